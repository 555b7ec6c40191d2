"""The rule set `email-1`. Every mail here is invented."""

import base64
import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.config.settings import FOR_NEW_MODELS, MessageSettings, ModelSettings
from worker.core.records import Cleaning
from worker.messages.decode import Decoder
from worker.text.wording import any_of, folded

ASK = "The app crashes."
OLD = "Your parcel is on its way and should arrive on Friday."
SHOP = "Shop <help@shop.example>"
HEADERS = f"From: {SHOP}\nSent: Monday, May 4, 2026 9:14 AM\nTo: Ann\nSubject: Parcel"
WROTE = f"On Mon, 4 May 2026 at 09:14, {SHOP} wrote:"
HTML_WROTE = WROTE.replace("<", "&lt;")
HTML_HEADERS = HEADERS.replace("<", "&lt;").replace("\n", "<br>")
BLOB = base64.encodebytes(random.Random(0).randbytes(400)).decode()


def read(text, subject=None, cleaning=FOR_NEW_MODELS):
    value = json.dumps({"id": 1, "subject": subject, "text": text}).encode()
    return Decoder(MessageSettings(), cleaning).decode(None, value).text


def short(value):
    return str(value)[:40]


THREAD_MARKS = [
    WROTE,
    "On Mon, May 4, 2026 at 9:14\u202fAM Shop <\nhelp@shop.example> wrote:",
    "On Mon, May 4, 2026 at 9:14 AM Shop <help@shop.example\n> wrote:",
    f"On Mon, May 4, 2026 at 9:14 AM {SHOP}\nwrote:",
    "On 5/4/26 09:14, Shop wrote:",
    f"---- On Mon, 04 May 2026 09:14:00 +0200 {SHOP} wrote ----",
    "On Mon, 4 May at 9:14 AM, Shop <help@shop.example> wrote:",
    f"Am Mo., 4. Mai 2026 um 09:14 Uhr schrieb {SHOP}:",
    f"{SHOP} schrieb am Mo. 4. Mai 2026 um 09:14:",
    f"Le lun. 4 mai 2026 à 09:14, {SHOP} a écrit\xa0:",
    f"El lun, 4 may 2026 a la(s) 9:14 a.m., {SHOP} escribió:",
    f"Il giorno lun 4 mag 2026 alle ore 09:14 {SHOP} ha scritto:",
    f"Em seg., 4 de mai. de 2026 às 09:14, {SHOP} escreveu:",
    f"Op 4 mei 2026 om 09:14 heeft {SHOP} het volgende geschreven:",
    f"Den mån 4 maj 2026 kl 09:14 skrev {SHOP}:",
    f"pon., 4 maj 2026 o 09:14 {SHOP} napisał(a):",
    f"пн, 4 мая 2026 г. в 09:14, {SHOP}:",
    f"{SHOP} 于2026年5月4日周一 09:14写道：",
    f"在 2026年5月4日，09:14，{SHOP} 写道：",
    f"2026年5月4日(月) 9:14 {SHOP}:",
    f"2026/05/04 9:14、{SHOP}のメール:",
    HEADERS,
    f"{'_' * 32}\n{HEADERS}",
    f"-----Original Message-----\n{HEADERS}",
    f"--------------- Original Message ---------------\n{HEADERS}",
    "From: Shop\nSent: Monday\nTo: Ann",
    "*From:* Shop\n*Date:* 4 May 2026\n*To:* a@x.example;\nb@x.example;\n*Subject:* Parcel",
    f"Von: {SHOP}\nGesendet: Montag, 4. Mai 2026 09:14\nAn: Ann\nBetreff: Paket",
    f"De\xa0: {SHOP}\nEnvoyé\xa0: lundi 4 mai 2026 09:14\nÀ\xa0: Ann\nObjet\xa0: Colis",
    f"De: {SHOP}\nEnviado el: lunes, 4 de mayo de 2026 9:14\nPara: Ann\nAsunto: Paquete",
    f"Da: {SHOP}\nInviato: lunedì 4 maggio 2026 09:14\nA: Ann\nOggetto: Pacco",
    f"Van: {SHOP}\nVerzonden: maandag 4 mei 2026 09:14\nAan: Ann\nOnderwerp: Pakket",
    f"------------------ 原始邮件 ------------------\n发件人: {SHOP}\n发送时间: 2026年5月4日",
    f"差出人: {SHOP}\n送信日時: 2026年5月4日 9:14\n宛先: Ann\n件名: 荷物",
    "##- Please type your reply above this line -##",
    "##- Bitte geben Sie Ihre Antwort über dieser Zeile ein. -##",
    "Sam Agent, May 4, 2026, 09:14 GMT+2",
    "Sam Agent (Shop)\nMay 4, 2026, 9:14 AM PDT",
    "2026-05-04 09:14:02 - Sam Agent (Additional comments)",
    "On Monday, May 4, 2026, Shop wrote:",
    "—-—-—-—\nReply above this line.",
    "### この行より上に返信してください ###",
]


@pytest.mark.parametrize("mark", THREAD_MARKS, ids=short)
def test_a_thread_is_dropped_and_an_answer_below_it_stays(mark):
    assert read(f"{ASK}\n\n{mark}\n\n{OLD}") == ASK
    assert read(f"{ASK}\n{mark}\n> {OLD}\n>\n>> Older".replace("\n", "\r\n")) == ASK
    assert read(f"{mark}\n> {OLD}\n\n{ASK}").endswith(ASK)
    assert OLD not in read(f"{mark}\n> {OLD}\n\n{ASK}")


@pytest.mark.parametrize(
    "mail",
    [
        f"{ASK} {WROTE} {OLD}",
        f"{ASK} {HEADERS} {OLD}".replace("\n", " "),
        f"{ASK}\n\n> {WROTE}\n>\n> {OLD}",
        f"> {OLD}\n\n{ASK}",
        f'On 04/05/2026, 09:14, "Shop" <help@shop.example> wrote:\n\n    {OLD}\n\n{ASK}',
        f'<div>{ASK}</div><div class="gmail_quote"><div class="gmail_attr">{HTML_WROTE}<br></div>'
        f'<blockquote class="gmail_quote">{OLD}</blockquote></div>',
        f'<div class="moz-cite-prefix">{HTML_WROTE}</div><blockquote type="cite">{OLD}</blockquote>'
        f"<p>{ASK}</p>",
        f'<body>{ASK}<br><blockquote type="cite">{HTML_WROTE}<br><br>{OLD}</blockquote></body>',
        f'<div>{ASK}</div><hr><div id="divRplyFwdMsg">{HTML_HEADERS}</div><div>{OLD}</div>',
        f"<p>{ASK}</p><table><tr><th>From:</th><td>help@shop.example</td></tr><tr><th>Date:</th>"
        f"<td>4 May 2026</td></tr><tr><th>Subject:</th><td>Parcel</td></tr></table><p>{OLD}</p>",
        f'<div>{ASK}</div><div class="ydp1yahoo_quoted"><div>{HTML_WROTE}</div>{OLD}</div>',
        f'<div>{ASK}</div><div class="freshdesk_quote"><blockquote>{OLD}</blockquote></div>',
        f'<blockquote style="margin:0 0 0 40px;border:none">{ASK}</blockquote>',
    ],
    ids=short,
)
def test_other_shapes_of_thread(mail):
    assert read(mail) == ASK


def test_answers_between_quotes_stay():
    mail = f"{WROTE}\n> Which phone is it?\nA Pixel.\n\n> What happens?\n{ASK}\n> Regards"
    assert read(mail).split() == f"A Pixel. {ASK}".split()


@pytest.mark.parametrize(
    ("mail", "subject"),
    [
        (
            f"She has waited a week.\n\n---------- Forwarded message ---------\n{HEADERS}\n\n{ASK}",
            "",
        ),
        (f"Odd case.\n\nBegin forwarded message:\n\n> From: {SHOP}\n> Date: 4 May\n>\n> {ASK}", ""),
        (f"Odd case.\n\n> Anfang der weitergeleiteten Nachricht:\n>\n> {ASK}", ""),
        (f"Odd case.\n\n{HEADERS}\n\n{ASK}", "FW: Parcel"),
        (f"Odd case.\n\n{HEADERS}\n\n{ASK}", "[EXT] WG: Paket"),
        (f"Hi Tom,\n\nCould you look into this?\n\nThanks,\nAnn Lee\n\n{HEADERS}\n\n{ASK}", ""),
        (f"A customer sent this to sales:\n\n{HEADERS}\n\n{ASK}", ""),
        (f"Bitte übernehmen.\n\n{HEADERS}\n\n{ASK}", ""),
        (f"Kind regards,\nAnn Lee\n\n{HEADERS}\n\n{ASK}", ""),
        (f"Ann Lee\n+44 20 7946 0000\n\n{HEADERS}\n\n{ASK}", ""),
        (f"Sent from my iPhone\n\n{WROTE}\n> {ASK}", ""),
        (f"Any update?\n\n{WROTE}\n> {ASK}", ""),
        (f"My answers are in red.\n\n{HEADERS}\n\n{ASK}", ""),
        (f"FYI\n\n{HEADERS}\n\nSee below.\n\n{HEADERS}\n\n{ASK}", ""),
    ],
    ids=short,
)
def test_a_forward_or_a_note_keeps_the_message_below_but_not_its_thread(mail, subject):
    text = read(f"{mail}\n>> {OLD}", subject)
    assert ASK in text
    assert OLD not in text
    assert "shop.example" not in text


@pytest.mark.parametrize("ask", ["It came in pieces.", "It went to the wrong address.", "In red?"])
def test_a_short_request_is_not_a_note(ask):
    assert read(f"{ask}\n\n{HEADERS}\n\n{OLD}") == ask


def test_a_request_below_the_signature_stays_beside_a_footer():
    footer = "This email is confidential."
    assert read(f"One thing.\nRegards,\nAnn\n\n{ASK}\n{footer}") == f"One thing.\n\n{ASK}"
    assert "my order" in read(f"One thing.\nRegards,\nAnn\n\nCancel my order. {footer}")


def test_thanks_are_a_message():
    assert read(f"Thank you!\n\n{WROTE}\n> {OLD}") == "Thank you!"


@pytest.mark.parametrize(
    "opening",
    [
        "Dear Support Team,\n\nI hope this email finds you well.",
        "Hi there!\nHope you had a great weekend. How are you?",
        "Good morning Mr. Lee,",
        "Sehr geehrte Damen und Herren,",
        "Bonjour,\n\nJ’espère que vous allez bien.",
        "Estimado equipo de soporte:",
        "ご担当者様\n\nいつもお世話になっております。",
        "尊敬的客服：\n您好！",
        "[EXTERNAL]",
        "Hi team, hope you are well.",
        "WARNING: This email came from outside the company. If in doubt, report it as phishing.",
        "*** EXTERNAL EMAIL ***",
        "CAUTION: This email originated from outside of the organization. Do not click links or "
        "open attachments unless you recognize the sender and know the content is safe.\nHello,",
        "You don't often get email from ann@x.example. Learn why this is important"
        "<https://aka.ms/LearnAboutSenderIdentification>",
        "ACHTUNG: Diese E-Mail stammt von außerhalb der Organisation. Klicken Sie nicht auf Links.",
        "注意：このメールは組織外から送信されました。",
    ],
    ids=short,
)
def test_greetings_and_banners_go(opening):
    assert read(f"{opening}\n\n{ASK}") == read(f"{opening}\n{ASK}") == ASK


@pytest.mark.parametrize(
    "ending",
    [
        "Kind regards,\nAnn Lee\nHead of Billing | Lee Freight Ltd.\nT: +44 20 7946 0000",
        "Thanks,\nann",
        "Thanks, Ann",
        "I would appreciate a quick reply.\nRegards,\nAnn\n\nWe accept no liability. Terms apply.",
        "Viele Grüße\ni. A. Anna Roth\n\nPrices may change. This message is private.",
        "With gratitude,\nAnn Lee",
        "Ann Lee\nFinance Director\nLee Freight",
        "Best,\nAnn\nt. 020 7946 0000\nDelivering on time since 1982.\n\nFollow us on the web!",
        "Thank you in advance for your help.\n\nSincerely,\n\nDr. A. Lee\n\n1 High Street, Leeds",
        "-- \nAnn Lee\nAccounts payable\nann@x.example",
        "Ann Lee\nOffice Manager, Lee Freight\nPhone: 555-010-0199",
        "Mit freundlichen Grüßen / Best regards\nAnna Roth\n\nSitz der Gesellschaft: Ulm",
        "Cordialement,\nAnne Petit\nResponsable des achats",
        "Un saludo,\nAna Ruiz",
        "よろしくお願いいたします。\n\n━━━━━━\n山田商事 山田花子\nTEL: 03-0000-0000",
        "此致\n敬礼\n王芳\n电话：010-0000 0000",
        "Sent from my iPhone",
        "Sent from my Verizon, Samsung Galaxy smartphone",
        "Get Outlook for iOS<https://aka.ms/o0ukef>",
        "Von meinem iPhone gesendet",
        "Envoyé de mon iPad",
        "iPhoneから送信",
        "发自我的iPhone",
        "DISCLAIMER: This message and any attachments are confidential. If you are not the intended"
        "\nrecipient, please delete it and notify the sender.\n\nAny views or opinions are the "
        "author's. We accept no liability for viruses.",
        "The information in this e-mail may be privileged and confidential. Copying is unlawful.",
        "Diese E-Mail enthält vertrauliche Informationen. Wenn Sie nicht der richtige Adressat "
        "sind, informieren Sie bitte den Absender. Die unbefugte Weitergabe ist nicht gestattet.",
        "Ce message et ses pièces jointes sont confidentiels. Toute diffusion est interdite.",
        "本メールには機密情報が含まれています。誤って受信された場合は削除してください。",
        "本邮件及其附件含有保密信息。如果您错收了本邮件，请通知发件人并删除。",
        "Please consider the environment before printing this email.",
        "--------------------------------\nThis email is a service from Shop.\n\n[AB12CD-EF34]",
        "Ref:MSG0012345_aBcDeFgHiJkLmNoPqRsT",
        "ref:_00D1a2B3c._5001x2Y3z:ref",
        "thread::aB3dE5fG7hI9jK1lM3nO5pQ::",
        "[cid:image001.png@01DC0000.00000000]",
        "<mailto:ann@shop.example>",
        f"data:image/png;base64,{BLOB}",
        f"Content-Disposition: attachment; a.pdf\nContent-Transfer-Encoding: base64\n{BLOB}",
        f"-----BEGIN PGP SIGNATURE-----\n{BLOB}",
        f"{BLOB}-----END PGP SIGNATURE-----",
        "https://eur01.safelinks.protection.outlook.com/?url=https%3A%2F%2Fx.example&data=05",
        "https://shop.example/sale?utm_source=mail",
        BLOB,
    ],
    ids=short,
)
def test_signatures_footers_and_machine_text_go_and_a_postscript_stays(ending):
    assert read(f"{ASK}\n\n{ending}") == ASK
    assert read(f"{ASK}\n\n{ending}\n\n{WROTE}\n> {OLD}") == ASK
    assert read(f"{ASK}\n\n{ending}\n\nP.S. Cancel the order.").endswith("P.S. Cancel the order.")


@pytest.mark.parametrize(
    "text",
    [
        "Hi, card declined\nagain today",
        "Hello I Need A Refund\nOrder 5",
        "I hope you can refund this.\nIt broke.",
        "It broke.\nThanks.\nthe replacement broke too",
        "It broke.\nThanks for nothing, you lost it",
        "First problem\n--\nThe second is that the invoice is wrong.",
        "Where is the money?\nSent from my savings account",
        "The photo is missing.\nSent from my iPhone but it never arrived",
        "Change the address to:\n\nAnn Lee\n1 High Street\n+44 20 7946 0000",
        "Cancel the trip.\nFrom: Leeds\nTo: York\nDate: 4 May 2026 09:14\n\nThe train was late.",
        "Website enquiry\nFrom: ann@x.example\nSubject: Login\n\nThe password fails.",
        "No refund came.\nOn 4 May 2026 at 09:14 your agent wrote:\nWe will refund you.\nWhen?",
        "The build fails.\n\n> shop@1.0.0 build\n> tsc --strict\n\nnpm ERR! code 2",
        "It shows this:\n> Your card was declined.\nWhy?",
        "It fails.\n>>> import shop\nImportError: no module",
        "It fails.\n2026-05-04 09:14:02 ERROR could not send to <ann@x.example>:\nretrying",
        f"It bounces.\n```\n{HEADERS}\n```\nPlease fix it.",
        "I received this email in error and it has confidential data of another recipient.",
        "Hacked.\nThis email is to report the unauthorised disclosure of confidential data.",
        'Odd.\nYour footer says "if you are not the intended recipient", which scares clients.',
        "Since the <script> above </body> went in, nothing loads.",
        "Put <script> first and </script> last, and the page is blank.",
        "The text `<b>bold</b>` shows raw, and so does `<br>`.",
        "if a < b or List<T> then Ann <ann@x.example> fails",
        "https://shop.example/api/orders?id=5 returns 500",
        "Missing: /var/lib/shop/exports/2026/05/04/orders_and_refunds_for_the_month/part-0001",
        "=?x-unknown?Q?abc?= =?utf-8?B?a?=",
        "Hello again. It is late.\nThe parcel has been scanned by the courier.\nSee:",
        "Two things:\nThe parcel was sent from outside the EU.\nThe apps do not open any more.",
        "Two things:\nWe are registered in England, so no VAT is due.",
        "Two things:\nTell us if you have received this payment. Tried to unsubscribe, no luck.",
        "Happy with the support so far.\nKeep it up:",
        "Thanks!",
        "Sent from my iPhone",
        "https://shop.example/?utm_source=mail",
    ],
    ids=short,
)
def test_words_that_only_resemble_a_mark_stay(text):
    assert read(text) == text


@pytest.mark.parametrize(
    "markup",
    [
        f'<div style="DISPLAY: none !important">{OLD}</div><p>{ASK}</p>',
        f'<p>{ASK}<span style="font-size:0px">{OLD}</span></p>',
        f'<div style="max-height:0;overflow:hidden"><p>{OLD}</p></div>{ASK}',
        f'<p hidden>{OLD}</p><p style="opacity:0">{OLD}</p><p style="opacity:0.9">{ASK}</p>',
        f'<table><tr><td style="font-size:0"><div style="font-size:14px">{ASK}</div></table>',
        f"<style>.a,.b{{display:none}} @media(max-width:9px){{.c{{display:none}}}}</style>"
        f'<p class="x b">{OLD}</p><p class="c">{ASK}</p>',
        f"<!--[if mso]>{OLD}<![endif]--><title>{OLD}</title><p>{ASK}</p>",
        f'{ASK}<div style="display:none">{OLD}</div>',
        f'<p>{ASK}</p><div class="gmail_signature"><div>Ann Lee</div><div>Returns desk</div></div>',
        f'<p>Hello,</p><div id="Signature"><p>{ASK}</p><p>Regards,<br>Ann</p></div>',
    ],
    ids=short,
)
def test_hidden_html_is_not_read(markup):
    assert read(markup) == ASK


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        (
            "<p>My <script> tag breaks if (n<limit) holds</p>",
            "My <script> tag breaks if (n<limit) holds",
        ),
        ('<img src="a.png">\nWith `n<limit` it\nstops', "With `n<limit` it\nstops"),
        ("A <div hidden> shows <b>twice</b>", "A <div hidden> shows twice"),
        ("<p>The <!-- mark breaks it</p>", "The <!-- mark breaks it"),
    ],
)
def test_markup_swallows_no_prose(markup, text):
    assert read(markup) == text


@pytest.mark.parametrize(
    ("subject", "text"),
    [
        ("=?utf-8?Q?Rechnung_f=C3?=\r\n =?UTF-8?Q?=BCr_Mai?=", "Rechnung für Mai"),
        ("Re: =?ISO-8859-1?Q?d=E9bit=E9?= deux fois", "débité deux fois"),
        (f"=?iso-2022-jp?B?{base64.b64encode('請求'.encode('iso-2022-jp')).decode()}?=", "請求"),
        ("[EXTERNAL] RE: Fwd: Late [ ref:_00D1a2B3c._5001x2Y3z:ref ]", "Late"),
    ],
)
def test_a_subject_is_decoded_and_is_enough_alone(subject, text):
    assert read("Sent from my iPhone", subject) == text


def test_html_and_quotes_can_still_be_left_in():
    def cleaning(**flags):
        return ModelSettings(cleaning_rules="email-1", **flags).cleaning()

    mail = f"Hello,\nIt is <b>down</b>.\n\n{WROTE}\n> {OLD}"
    assert read(mail, cleaning=cleaning()) == "It is down."
    assert read(mail, cleaning=cleaning(html=False)) == "It is <b>down</b>."
    assert read(mail, cleaning=cleaning(drop_quotes=False)) == f"It is down.\n\n{WROTE}\n> {OLD}"


def test_a_flag_changes_a_models_rule_set_either_way():
    assert ModelSettings().cleaning(FOR_NEW_MODELS) == FOR_NEW_MODELS
    assert ModelSettings(cleaning_rules="email-1").cleaning(Cleaning()) == FOR_NEW_MODELS
    assert ModelSettings(cleaning_rules="basic").cleaning(FOR_NEW_MODELS) == Cleaning()
    quotes_kept = Cleaning(rules="email-1")
    assert ModelSettings(cleaning_rules="email-1").cleaning(quotes_kept) == quotes_kept


PIECES = [
    *THREAD_MARKS,
    *["\n", "\n\n", "\r", " ", "> ", "```", "`", "--", "Thanks,", "Hi", ":", "From:", "<", ">"],
    *["<p>", "</p>", "<style>", "</style>", "{", "}", "<!--", "=?utf-7?Q?+2D0-?=", "Notice", "\0"],
]


@given(st.lists(st.sampled_from(PIECES) | st.text("aZ1.é様", max_size=4), max_size=12))
def test_a_request_that_comes_first_survives_whatever_follows(pieces):
    text = read(f"{ASK}\n{''.join(pieces)}")
    assert text.encode().startswith(ASK.encode())


@pytest.mark.parametrize(
    "unit",
    [
        *[
            "\n",
            " ",
            "a",
            ".",
            "-",
            "> ",
            ">\n",
            "a\n",
            "```\n",
            "`",
            "<a ",
            '<a "',
            "</b>",
            "<!--",
        ],
        *[
            "<blockquote>",
            "<style>a{",
            "=?a?Q?b?= ",
            "http://",
            "a@b.",
            "1 ",
            "On 1 wrote ",
            "[cid:",
        ],
        *["From: a\n", "Thanks,\n", "Notice\n", "I hope. ", "This email is confidential. ", "様"],
        f"FYI\n{WROTE}\n",
        f"{WROTE}\n> a\n",
    ],
    ids=repr,
)
def test_a_request_survives_a_long_run_of_any_mark(unit):
    assert read(f"<b>{ASK}</b> a@b.example:\n{unit * (40_000 // len(unit))}x").startswith(ASK)


@given(st.lists(st.text("ab.", min_size=1, max_size=4), min_size=1), st.text("ab.", max_size=6))
def test_a_list_of_phrases_matches_the_longest_that_lets_the_rest_match(choices, text):
    for rest in ("", "a"):
        fitting = [choice for choice in choices if text.startswith(choice + rest)]
        found = re.match(f"({any_of(choices)}){rest}", text)
        assert (found and found[1]) == max(fitting, key=len, default=None)


@given(st.text("aÉ’ \t\n\x1f\x85\xa0\u2003\u200b"))
def test_folding_leaves_one_space_between_words(text):
    assert folded(text) == " ".join(text.lower().replace("’", "'").split())


def test_a_very_long_mail_loses_only_its_marks():
    log = "".join(f"09:14:02 INFO step {step} done\n" for step in range(5000))
    assert read(f"Hi,\n{log}{ASK}\nThanks,\nAnn").split() == f"{log}{ASK}".split()
    assert read(f"{ASK}\n{HEADERS}\n\n{log}") == ASK
    assert read(f"{WROTE}\n" + f"> {OLD}\n" * 5000 + ASK) == ASK


def test_real_requests_without_marks_are_untouched(shared):
    for name in ("nlupp/banking.jsonl", "sentiment/train.jsonl"):
        for line in (shared / "data" / name).read_text().splitlines():
            text = json.loads(line)["text"]
            assert read(text).split() == text.split()
