import pytest

from tests.messages.helpers import decode


def cleaned(text, **settings):
    return decode({"id": 1, "text": text}, **settings).text


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<p>One</p><p>T<b>wo</b>&nbsp;&amp;\n three</p>", "One\nTwo & three"),
        ("a<BR>b<br/>c", "a\nb\nc"),
        ("<p>never closed", "never closed"),
        ("<p>if a < b</p>", "if a < b"),
        ("<style>p{color:red}</style><script>x('</p>')</script><!-- c -->Hi", "Hi"),
        ("<html><head><title>T</title><meta charset=latin1></head><body>café</body>", "café"),
        ("<table><tr><td>Order</td><td>5</td></tr></table>", "Order\n5"),
        (f'<img src="data:image/png;base64,{"A" * 50_000}">See above', "See above"),
        ("<html><body><p>Hi</p></body></html>Sent from my phone", "Hi\nSent from my phone"),
        ("<div>" * 20_000 + "deep" + "</div>" * 20_000 + "after", "deep\nafter"),
        ("<p>Write to <help@example.com> today</p>", "Write to today"),
    ],
    ids=lambda value: value[:20],
)
def test_html_becomes_what_a_reader_sees(markup, text):
    assert cleaned(markup) == text


@pytest.mark.parametrize(
    "text",
    [
        "a < b",
        "a <b and c> d",
        "My <div> is gone",
        "Me <me@example.com> &amp; <3",
        "A<T>",
    ],
)
def test_plain_text_stays_as_it_is(text):
    assert cleaned(text) == text


def test_unfinished_markup_leaves_no_trace_in_the_next_ticket():
    for unfinished in ("<script>x", "<!-- x", "<blockquote><svg>", "<a href='", "<plaintext>"):
        assert cleaned(f"<p>One</p>{unfinished}", drop_quotes=True) == "One"
        assert cleaned("<p>Two</p>", drop_quotes=True) == "Two"


def test_long_markup_is_read_whole():
    style = "<style>" + "a<b{}" * 1000 + "</style>"
    assert cleaned(style + "<p>wörd &amp; <b>x</b></p>" * 500) == "\n".join(["wörd & x"] * 500)


def test_markup_alone_is_no_text():
    assert decode({"id": 1, "text": "<div><br>&nbsp;</div>"}).reason == "missing_text"


@pytest.mark.parametrize(
    "thread",
    [
        "Still broken.\n\nOn Mon, 3 Mar 2025 at 09:12, Help <h@example.com> wrote:\n> Fixed\n> now",
        "Still broken.\r\n\r\nOn Mon, 3 Mar 2025 at 09:12, H <\r\nh@example.com> wrote:\r\nFixed",
        "On 3/3/25 9:12 AM, Help wrote:\n> Fixed\n\nStill broken.",
        "Still broken.\n-----Original Message-----\nFixed",
        "Still broken.\n\nFrom: Help\nSent: Monday\nTo: Me\n\nFixed",
        "Still broken.\nAm 03.03.2025 um 09:12 schrieb Help:\n> Fixed",
        "<div>Still broken.</div><div class='gmail_quote'>Help wrote:<p>Fixed</p></div>",
        "<p>Still broken.</p><blockquote>Fixed<blockquote>Older</blockquote></blockquote>",
    ],
)
def test_quoted_replies_are_dropped_on_request(thread):
    assert cleaned(thread, drop_quotes=True) == "Still broken."
    assert "Fixed" in cleaned(thread)


@pytest.mark.parametrize("text", ["On Monday you wrote:\nno fee. Why 5 > 0?", "> only a quote"])
def test_dropping_quotes_keeps_the_customers_own_words(text):
    assert cleaned(text, drop_quotes=True) == text
