// Reads a command as people paste it: on one line as for a shell, or with an argument on each line.

const WORD = /(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\])+|\S/g;
const PIECE = /'([^']*)'|"((?:\\.|[^"\\])*)"|\\(.)/g;
const FOR_A_SHELL = /^(\|\|?|&&?|\d?[<>].*|.*;|[#$].*|.*(\$[\w{(]|`).*)$/;
const TYPESET = /^[“”‘’–—]/;
const FLAG_AND_VALUE = /^(--?[A-Za-z][\w.-]*)\s+(.*)$/;

/** @type {(line: string) => string[]} */
function wordsIn(line) {
  const words = line.match(WORD);
  if (words.some((each) => `'"\\`.includes(each))) throw new Error("a quote is not closed");
  if (/^\w+=/.test(words[0])) throw new Error(`put ${words[0].split("=")[0]} under Environment`);
  const typeset = words.find((each) => TYPESET.test(each));
  if (typeset) throw new Error(`${typeset} has a typeset quote or dash, so type it again`);
  const operator = words.find((each) => FOR_A_SHELL.test(each.replace(PIECE, "_")));
  if (operator) throw new Error(`${operator} needs a shell, so write sh -c '…'`);
  const unquoted = (_, single, double, escaped) => single ?? double?.replace(/\\(["\\$`])/g, "$1") ?? escaped;
  return words.map((each) => each.replace(PIECE, unquoted));
}

/** @type {(lines: string[]) => string[]} */
export function argvOf(lines) {
  const [first, ...rest] = lines.join("\n").replaceAll("\\\n", " ").split("\n");
  return [...wordsIn(first), ...rest.flatMap((each) => each.match(FLAG_AND_VALUE)?.slice(1) ?? each)];
}

/**
 * Whether a line for each of these arguments is read back as they are.
 * @param {string[]} argv
 */
export const survivesLines = (argv) =>
  /^[^\s'"\\=;$#`]+$/.test(argv[0]) && !argv.some((each) => FLAG_AND_VALUE.test(each) || each.endsWith("\\"));
