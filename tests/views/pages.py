"""What a reader of some HTML gets."""

from collections import Counter, defaultdict
from html.parser import HTMLParser

# All that a view may be made of. None of these runs or fetches anything.
ELEMENTS = {
    "div", "style", "pre", "code", "table", "thead", "tbody", "tr", "th", "td", "ol", "ul", "li", "details", "summary",
    "b", "i", "em", "var", "u", "mark", "ins", "del", "svg", "g", "path", "rect", "circle", "text",
}  # fmt: skip


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.text, self.open, self.balanced = html, "", [], True
        self.elements, self.attributes, self.texts = Counter(), defaultdict(list), defaultdict(list)
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.open.append(tag)
        self.elements[tag] += 1
        for name, value in attributes:
            self.attributes[name].append(value)

    def handle_endtag(self, tag):
        self.balanced &= bool(self.open) and self.open.pop() == tag

    def handle_data(self, data):
        if self.open[-1:] != ["style"]:
            self.text += data
            self.texts["".join(self.open[-1:])].append(data)


def shown(view):
    """The view's page, once it is known to be small, well formed and self-contained."""
    page = Page(view._repr_html_())
    assert len(page.html.encode()) < 100_000
    assert page.balanced and not page.open
    assert page.elements.keys() <= ELEMENTS
    assert not [name for name in page.attributes if name.startswith("on") or name in ("src", "href", "id", "style")]
    assert "url(" not in page.html and "@import" not in page.html
    return page
