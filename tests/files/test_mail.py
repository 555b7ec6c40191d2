"""Saved mail and mailboxes."""

import json
from email.message import EmailMessage

import pytest

from worker.config.settings import MessageSettings
from worker.core.records import Ticket
from worker.files import read_records

TEXT = "Посылка до сих пор не пришла, проверьте заказ."
SEPARATOR = b"From nora@feld.example Mon Mar  2 09:14:00 2026\n"


def mail(text=TEXT, message_id="<a1@feld.example>", **options):
    message = EmailMessage()
    message["MIME-Version"] = "1.0"
    message["From"], message["Subject"] = "Nora <nora@feld.example>", "Заказ"
    if message_id:
        message["Message-ID"] = message_id
    message.set_content(text, **options)
    return message


def with_html(text):
    message = mail(text)
    message.add_alternative(f"<div>{TEXT}</div>", subtype="html")
    message.add_attachment("A log that is not the request", filename="log.txt")
    return message


def forwarded():
    message = mail("")
    message.add_attachment(mail(message_id="<inner@feld.example>"))
    return message


SAVED = {
    "base64": bytes(mail(charset="koi8-r", cte="base64")),
    "quoted-printable": bytes(mail(cte="quoted-printable")).replace(b"\n", b"\r\n"),
    "padded lines": bytes(mail(cte="quoted-printable")).replace(b"=\n", b"= \n"),
    "a padded header": bytes(mail(cte="base64")).replace(b"base64", b"base64 "),
    "a wrong charset": bytes(mail(charset="cp1251")).replace(b'"cp1251"', b"us-ascii"),
    "an unknown charset": bytes(mail()).replace(b'"utf-8"', b"unknown-8bit"),
    "a raw subject": f"Message-ID: <a1@feld.example>\nSubject: Заказ\n\n{TEXT}".encode(),
    "html": bytes(mail(TEXT.replace(",", "&#44;"), subtype="html")),
    "alternatives": bytes(with_html(TEXT)),
    "an empty alternative": bytes(with_html(" ")),
    "an attached mail": bytes(forwarded()),
    "a mailbox of one": (SEPARATOR + bytes(mail())).replace(b"\n", b"\r"),
}


@pytest.mark.parametrize("kind", SAVED)
def test_each_way_of_saving_gives_the_same_ticket(read, kind):
    assert read(SAVED[kind]) == [Ticket("<a1@feld.example>", f"Заказ\n{TEXT}")]


def test_a_mailbox_is_cut_only_between_mails_and_each_gets_an_id(read):
    texts = ["It is late.\n\nFrom now on, call.", "It broke.\n\n>From day one."]
    mails = [SEPARATOR + bytes(mail(text, message_id=None)) + b"\n" for text in texts]
    first, second = read(b"".join(mails))
    assert first.text.endswith("From now on, call.") and second.text.endswith("\nFrom day one.")
    assert first.id != second.id == read(mails[1])[0].id


@pytest.mark.parametrize("when", [b"", b" 2026-03-02T09:00:00Z"])
def test_a_mailboxs_separator_may_have_another_time_or_none(read, when):
    one = b"From a@b.example%b\n%b\n" % (when, bytes(mail("It is late.")))
    assert [ticket.text.endswith("It is late.") for ticket in read(one * 2)] == [True, True]


def test_a_plain_part_that_only_points_to_the_html_is_not_read(read):
    message = mail("Please use an HTML viewer.")
    message.add_alternative("<p>It is late.</p>", subtype="html")
    assert read(bytes(message))[0].text.endswith("It is late.")


def test_a_broken_character_does_not_change_the_charset(read):
    [ticket] = read(bytes(mail(cte="8bit")).replace("каз.".encode(), b"\xd0."))
    assert ticket.text.endswith("проверьте за\ufffd.")


def test_the_headers_of_an_automatic_reply_are_kept(save):
    message = mail()
    message["Auto-Submitted"] = "auto-replied"
    [record] = read_records(save(bytes(message)), MessageSettings())
    assert json.loads(record.value)["headers"]["Auto-Submitted"] == "auto-replied"


def test_a_reports_dates_are_no_mail_headers(read):
    assert read("From: 2026-03-01\nTo: 2026-03-31\n\nid,text\n1,Hi\n") == [Ticket("1", "Hi")]


def test_a_mails_addresses_are_no_unread_text(read, caplog):
    message = mail()
    message["To"] = "The help desk of the shop <help@shop.example>"
    read(bytes(message))
    assert not caplog.text
