import pytest

from poold.router.api.markdown.tree import parse

UNSEEN = {"p", "span", "mrow", "mi", "mn", "mo", "mtext"}


def outline(node):
    if isinstance(node, str):
        return node
    tag, attributes, children = node
    inner = "".join(map(outline, children))
    return inner if tag in UNSEEN else f"<{' '.join([tag, *attributes.values()])}|{inner}>"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("a<br>b<BR />c `<br>` <b>", "a<br|>b<br|>c <code|<br>> <b>"),
        ("See (http://host:80/a_b_c).", "See (<a http://host:80/a_b_c|http://host:80/a_b_c>)."),
        ("main.py, README.md, root@host.lan and ftp://a.com", "main.py, README.md, root@host.lan and ftp://a.com"),
        (r"\(x^2\) or $a_1 * b_1$", "<math inline|<msup|x2>> or <math inline|<msub|a1>*<msub|b1>>"),
        (r"$$\pi$$ \[ x \]", "<math block|π> <math block|x>"),
        ("So:\n\\[\na\n- b\n\\]\nDone", "So:<math block|a\N{MINUS SIGN}b>Done"),
        ("- $$\n  a\n  =\n  b\n  $$", "<ul|<li|<math block|a=b>>>"),
        (r"$$\begin{aligned}a&=b\end{aligned}$$", "<math block|<mtable true|<mtr|<mtd right|a><mtd left|=b>>>>"),
        ("$5 or $6, $5-$6, $HOME/$USER, $A/${B}", "$5 or $6, $5-$6, $HOME/$USER, $A/${B}"),
        ("$5 here and 6$ there; $$ is the pid, so $$", "$5 here and 6$ there; $$ is the pid, so $$"),
        ("$$\n```\n$$\n```", "$$<pre |$$\n>"),
        ("$$ is cash\n\nand so is $$", "$$ is cashand so is $$"),
        ("$$a\n+ b$$", "<math block|a+b>"),
        ("\\begin{equation}\nx_1\n\\end{equation}", "<math block|<msub|x1>>"),
        ("H<sub>2</sub>O</br>x<sup>*n*</sup>", "H<sub|2>O<br|>x<sup|<em|n>>"),
        ("See www.a.org/b.", "See <a https://www.a.org/b|www.a.org/b>."),
        ("见https://a.org/b。好", "见<a https://a.org/b|https://a.org/b>。好"),
        ("**注意。**是**甲**和。**乙**", "<strong|注意。>是<strong|甲>和。<strong|乙>"),
        (r"$\boxed{4}$", "<math inline|<menclose box|4>>"),
        (r"\[1\] and `$x$`", "[1] and <code|$x$>"),
        (r"\(\href{javascript:x}{y}\)", "<math inline|y>"),
        (r"\(\frac{\)", r"<code|\frac{>"),
        (r"\(\def\a{\a\a}\a\)", r"<code|\def\a{\a\a}\a>"),
        (rf"\({'{' * 99}x{'}' * 99}\)", f"<code|{'{' * 99}x{'}' * 99}>"),
    ],
)
def test_it_is_shown_as_a_reader_expects(text, shown):
    assert "".join(outline(block.node) for block in parse(text).blocks) == shown
