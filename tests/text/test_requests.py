"""No form of mail loses its request to the rules of `email-1`. Every mail here is invented."""

import base64
import json
import quopri
from email.message import EmailMessage

import pytest

from worker.config.settings import FOR_NEW_MODELS, MessageSettings
from worker.messages.decode import Decoder

ASK = "I was charged twice for the May invoice."
NEW = "I cannot sign in."
OLD = "Your parcel is on its way and should arrive on Friday."
SHOP, ANN = "Shop <help@shop.example>", "Ann Lee <ann@lee.example>"
FROM_SHOP = f"From: {SHOP}\nSent: Monday, May 4, 2026 9:14 AM\nTo: {ANN}\nSubject: Hello"
FROM_ANN = f"From: {ANN}\nSent: Monday, May 4, 2026 9:14 AM\nTo: Tom Ray\nSubject: Hello"
WROTE = f"On Mon, 4 May 2026 at 09:14, {SHOP} wrote:"


def read(text, subject=None):
    value = json.dumps({"id": 1, "subject": subject, "text": text}).encode()
    return Decoder(MessageSettings(), FOR_NEW_MODELS).decode(None, value).text


def short(value):
    return str(value)[:40]


@pytest.mark.parametrize(
    "note",
    [
        "Please see my answers in blue.",
        "Responses inline.",
        "I've replied to each of your questions in green, hope that is clear enough.",
        "Hi Sam,\n\nMy comments are next to yours.\n\nBest,\nAnn",
        "Thanks for getting back to me about my account. Answers underneath each point.",
        "Answered in CAPS",
        "Here you go.",
        "As requested.",
        "All filled in.",
        "I have added the details you asked for.",
        "Info added under your questions, sorry for the delay",
        "See my notes marked [AL].",
        "Pls find my replies against each question.",
        "Thanks Sam. I have answered your questions.",
        "My input is in yellow",
        "Meine Antworten in Rot.",
        "Mes réponses en bleu.",
    ],
    ids=short,
)
@pytest.mark.parametrize("mark", [f"{FROM_SHOP}\n\n", f"{WROTE}\n> "], ids=short)
def test_answers_within_the_earlier_message_are_read(note, mark):
    earlier = f"Thank you for your message. We need your details. What went wrong? {ASK}"
    assert ASK in read(f"{note}\n\n{mark}{earlier}", "RE: Hello")


@pytest.mark.parametrize(
    "lead_in",
    [
        "Someone has filled in the form on your website.",
        "You have a new voicemail.",
        "A visitor left an offline message in the chat widget on shop.example.",
        "New enquiry via Account & Billing. Do not reply to this notification.",
        "Missed call, 0:42 long. The recording is attached.",
        "A 2-page fax has arrived for extension 204.",
        "Marketplace buyer ann_77 has a question about order 1042.",
        "Mrs Lee is waiting for a reply today.",
        "This landed with me by mistake, I think it belongs with your lot.",
        "Tom is on holiday until the 14th so could somebody pick up his inbox?",
        "She rang twice this morning and sounded upset.",
        "Can billing take a look? I don't have access.",
        "VIP, handle with priority",
        "Ein Besucher hat das Kontaktformular ausgefüllt.",
    ],
    ids=short,
)
@pytest.mark.parametrize(
    "headers",
    [
        FROM_ANN,
        f"From: {ANN}\nDate: 4 May 2026\nSubject: Question",
        "From: +44 20 7946 0000\nTo: help@shop.example\nDate: 4 May 2026 09:14",
        f"-------- Препратено съобщение --------\n{FROM_ANN}",
    ],
    ids=short,
)
def test_a_lead_in_keeps_the_customers_words_below_its_headers(lead_in, headers):
    assert ASK in read(f"{lead_in}\n\n{headers}\n\n{ASK}")
    assert "printer is broken" in read(f"{lead_in}\n\n{headers}\n\nThe printer is broken.")


@pytest.mark.parametrize(
    "subject",
    [
        "EXTERNAL: FW: Hello",
        "[EXT] [#1042] Fwd: Hello",
        "*** SPAM *** WG: Hello",
        "[Fwd: Hello]",
        "Hello (fwd)",
        "İLT: Hello",
        "=?utf-8?Q?=E2=9A=A0_FW:_Hello?=",
    ],
)
def test_a_forward_is_known_behind_any_tag(subject):
    assert OLD in read(f"My parcel has not come.\n\n{FROM_SHOP}\n\n{OLD}", subject)


@pytest.mark.parametrize(
    "own",
    [
        NEW,
        "The app crashes.",
        "Do you have this jacket in blue?",
        "I love the new colours, well done.",
        "Please close the account.",
        "Ich kann mich nicht anmelden.",
    ],
)
@pytest.mark.parametrize("subject", ["RE: Hello", "[EXT] Re: FW: Hello"])
def test_a_request_of_its_own_drops_even_the_senders_earlier_one(own, subject):
    assert ASK not in read(f"{own}\n\n{FROM_ANN}\n\n{ASK}", subject)
    assert OLD not in read(f"{own}\n\n{FROM_SHOP}\n\n{OLD}")


@pytest.mark.parametrize(
    "own",
    [
        "Great service, really impressed with the team!",
        "Is the kettle dishwasher safe?",
        "I tried the steps below but the app still crashes.",
        "My invoice details are below the total and they are wrong.",
    ],
)
@pytest.mark.parametrize("mark", [f"{FROM_SHOP}\n\n", f"{WROTE}\n> "], ids=short)
def test_a_desks_message_is_dropped_below_any_words_of_the_customers(own, mark):
    assert read(f"{own}\n\n{mark}The parcel left the depot on Monday.") == own


@pytest.mark.parametrize(
    "mark", [f"{WROTE}\n> ", FROM_SHOP.replace(": Hello", ": RE: Hello") + "\n\n"], ids=short
)
def test_real_requests_drop_the_thread_below_them(shared, mark):
    lines = (shared / "data/categories.jsonl").read_text().splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    assert sum(ASK in read(f"{text}\n\n{mark}{ASK}") for text in texts) < 0.02 * len(texts)


SHOWN = "Your account has been locked after five attempts."


@pytest.mark.parametrize(
    "mail",
    [
        f"I keep getting this message\n\n> {SHOWN}\n\nWhat should I do?",
        f"When I open my order the page says\n> {SHOWN}",
        f"I tried to pay and got the following error.\n\n> {SHOWN}\n\nThanks,\nAnn",
        f"My order went through yesterday.\n\n> {SHOWN}\n\nWhy did that come up?",
        f"> {SHOWN}\n\nWhat does this mean?",
        f"> {SHOWN}\n\nWhy??",
        f"My order won't go through.\n\n> {SHOWN}",
        f"> {SHOWN}\n\nThis popped up in the app.",
        f"Help!\n\n> {SHOWN}",
        f"Bei mir steht nur\n\n> {SHOWN}\n\nWas kann ich tun?",
        f'<div>I see this.<br><blockquote class="gmail_quote">{SHOWN}</blockquote>Why?</div>',
        f"<p>Your site told me</p><blockquote><p>{SHOWN}</p></blockquote>",
    ],
    ids=short,
)
def test_the_senders_own_quotation_is_read(mail):
    assert SHOWN in read(mail)


@pytest.mark.parametrize(
    "mark",
    [
        f"من: {SHOP}\nتم الإرسال: الاثنين، ٤ مايو ٢٠٢٦ ٩:١٤ ص\nإلى: Ann\nالموضوع: الطرد",
        f"\u202bמאת: {SHOP}\nנשלח: יום שני 04 מאי 2026 09:14\nאל: Ann\nנושא: חבילה",
        "Από: Shop\nΣτάλθηκε: Δευτέρα, 4 Μαΐου 2026 9:14 πμ\nΠρος: Ann\nΘέμα: Δέμα",
        f"Nuo: {SHOP}\nIšsiųsta: 2026 m. gegužės 4 d. 09:14\nKam: Ann\nTema: Siunta",
        f"Šalje: {SHOP}\nPoslano: 4. svibnja 2026. 9:14\nPrima: Ann\nKopija: Tom\nPredmet: Paket",
        f"प्रेषक: {SHOP}\nभेजा गया: 4 मई 2026 09:14\nप्रति: Ann\nविषय: पार्सल",
        f"{'_' * 32}\nSaatja: {SHOP}\nSaadetud: 4. mai 2026 09:14\nAdressaat: Ann\nTeema: Pakk",
        f"Vào Th 2, 4 thg 5, 2026 vào lúc 09:14 {SHOP} đã viết:",
        "Vào Th 2, 4 thg 5, 2026 vào lúc 09:14 Shop <\nhelp@shop.example> đã viết:",
        f"Pada Sen, 4 Mei 2026 pukul 09.14 {SHOP} menulis:",
        f"في الاثنين، 4 مايو 2026 في 9:14 ص، كتب {SHOP}:",
        f"\u202aבתאריך יום ב׳, 4 במאי 2026 ב-9:14 מאת {SHOP}:\u202c",
        f"ในวันที่ จ. 4 พ.ค. 2569 เวลา 09:14 {SHOP} เขียนว่า:",
        f"सोम, 4 मई 2026 को 9:14 am बजे {SHOP} ने लिखा:",
        f"V pon., 4. maj 2026 ob 09:14 je oseba {SHOP} napisala:",
        f"2026-05-04, pr, 09:14 {SHOP} rašė:",
    ],
    ids=short,
)
def test_a_thread_is_known_by_its_shape_in_any_language(mark):
    assert read(f"{NEW}\n\n{mark}\n\n{OLD}") == read(f"{NEW}\n\n{mark}\n\n> {OLD}") == NEW


@pytest.mark.parametrize(
    "text",
    [
        f"Name: Ann\nEmail: {ANN}\nDate: 4 May 2026 09:14\nTopic: Other\nMessage: {ASK}\n\nEnd",
        f"Kunde: {ANN}\nZeit: 4. Mai 2026 09:14\nThema: Frage\nNachricht: {ASK}",
        f"On 4 May 2026 at 09:14 I heard from {SHOP} again:\n> {ASK}",
        f"The call fails.\n\nContent-Type: application/json\nAccept: */*\n\n{ASK}",
        "ORDER\n\nHELLO YOU HAVE DONE IT AGAIN SEE https://shop.example/a CHARGED TWICE",
        f"Hi,\nQuick question.\n--\nAnn Lee\n{ASK.removeprefix('I was ').title()}",
        f"Security\n\nHello,\nVersion 128.6 Details: https://shop.example/a {ASK.title()}",
    ],
    ids=short,
)
def test_what_only_resembles_a_thread_or_a_signature_is_read(text):
    assert "charged twice" in read(text).lower()


LONG = f"{ASK} The second payment of £49.99 left my card on Tuesday – and I’d like it back."


def raw(encoding="base64", charset="utf-8", subtype="plain", text=LONG):
    mail = EmailMessage()
    mail["Received"] = "from mx.lee.example by mx.shop.example; Mon, 4 May 2026 09:14:00 +0000"
    mail["From"], mail["To"], mail["Subject"] = ANN, SHOP, "Re: Reçu"
    mail["Date"] = "Mon, 04 May 2026 09:14:00 +0000"
    mail.set_content(text, subtype, charset, cte=encoding)
    return mail


def with_parts():
    mail = raw("quoted-printable")
    mail.add_alternative(f"<p>{LONG}</p>", "html")
    mail.add_attachment(OLD, filename="old.txt")
    mail.add_attachment(bytes(999), "image", "png", filename="a.png")
    return mail


@pytest.mark.parametrize(
    "mail",
    [
        raw().as_string(),
        raw().as_string().replace("\n", "\r\n"),
        raw().as_string(unixfrom=True),
        raw("quoted-printable", "cp1252").as_string(),
        raw("8bit").as_bytes().decode(),
        raw("8bit", "cp1252").as_bytes().decode("cp1252"),
        raw(charset="gb18030").as_string(),
        raw(subtype="html", text=f"<style>p{{}}</style><p>{LONG}</p>").as_string(),
        raw(text=f"Hi,\n{LONG}\n\n{WROTE}\n> {OLD}").as_string(),
        with_parts().as_string(),
    ],
    ids=range(10),
)
def test_a_raw_mail_is_read_as_a_mail_program_shows_it(mail):
    assert read(mail) == read(mail, "Re: Reçu") == f"Reçu\n{LONG}"


def test_a_raw_mail_is_read_below_a_note_or_without_its_headers():
    assert read(f"Odd one.\n\n{raw().as_string()}") == f"Odd one.\nReçu\n{LONG}"
    assert read(with_parts().as_string().partition("\n\n")[2]) == LONG
    assert read(quopri.encodestring(LONG.encode()).decode()) == LONG
    part = "Content-Type: text/plain\nContent-Transfer-Encoding: base64\n\n"
    assert read(part + base64.encodebytes(LONG.encode()).decode()) == LONG


def test_words_after_a_raw_mails_last_part_are_read():
    assert read(f"{with_parts().as_string()}\n{LONG}") == f"Reçu\n{LONG}\n\n{LONG}"


def test_a_broken_raw_mail_is_read_as_text():
    start = f"From: {ANN}\nContent-Type: multipart/mixed; boundary=b\n\n"
    assert ASK in read(start + ASK)
    assert ASK in read("Content-Type: message/rfc822\nMIME-Version: 1.0\n\n" * 2000 + ASK)


@pytest.mark.parametrize("size", [3, 300, 3000])
def test_the_length_of_a_thread_does_not_change_what_is_read(size):
    quote, log = f"> {OLD}\n" * size, "step 7 took 12 ms\n" * size
    assert read(f"{NEW}\n\n{WROTE}\n{quote}Friday.\n{quote}").split() == f"{NEW} Friday.".split()
    assert read(f"{WROTE}\n{quote}{NEW}\n{quote}") == NEW
    assert OLD not in read(f"{NEW}\n{log}\n{FROM_SHOP}\n\n" + f"{OLD}\n" * size)


@pytest.mark.parametrize(
    "form",
    [
        f"{{new}}\n\n{WROTE}\n> {{old}}",
        f"{{new}}\n\n{FROM_SHOP.replace('Subject:', 'Subject: RE:')}\n\n{{old}}",
        "<div>{new}</div><div class='gmail_quote'><blockquote>{old}</blockquote></div>",
    ],
    ids=["attribution", "headers", "html"],
)
@pytest.mark.parametrize("new", ["Can my daughter open an account?", "Where is my cash deposit?"])
def test_a_calm_question_stands_alone_above_a_thread_in_the_first_person(form, new):
    old = "I checked with my team, and I am afraid that the courier has lost the parcel."
    assert read(form.format(new=new, old=old)) == new
