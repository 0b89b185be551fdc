// Light or dark: the system's choice, until the user makes one.

const STORED = "poold.theme";

/** @type {(button: HTMLElement) => void} */
export function offerThemes(button) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const isDark = () => (localStorage.getItem(STORED) ?? (system.matches ? "dark" : "light")) === "dark";

  function apply() {
    document.documentElement.style.colorScheme = isDark() ? "dark" : "light";
    button.textContent = isDark() ? "Light" : "Dark";
    button.setAttribute("aria-label", `${button.textContent} theme`);
  }

  button.onclick = () => {
    localStorage.setItem(STORED, isDark() ? "light" : "dark");
    apply();
  };
  system.onchange = apply;
  apply();
}
