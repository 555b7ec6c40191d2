import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.core.records import UNKNOWN_LANGUAGE
from worker.text.language import common_languages, languages_of

LOG = "2026-01-02T10:00:01Z ERROR [main] pool-2 connection refused host=db-1 port=5432\n"
CASES = [
    ("en", "I was charged twice"),
    ("en", "WHERE IS MY PARCEL"),
    ("en", "It’s still not here 😡"),
    ("en", "Kubernetes operator rejects the manifest"),
    ("en", "Refund Hans-Willi Schuster"),
    ("en", "Hi, this is Renske van de Klashorst. My card has not arrived."),
    ("en", "New address:\nZoé Langlois\n58, rue de la Paix\n97121 Noël-sur-Mer"),
    ("en", "Please ship it to 北京市朝阳区建国路88号"),
    ("en", "Parcel for 鈴木 さゆり not delivered"),
    ("en", 'The page says "Die Zahlung konnte nicht verarbeitet werden" when I pay.'),
    ("en", LOG * 20 + "Why does this keep happening?"),
    ("en", "Ihre Bestellung wurde versandt\nWhere is my parcel? It has been two weeks."),
    ("en", "Votre commande a été expédiée\nPlease cancel this order."),
    ("en", "Su factura de marzo está disponible\nThe amount is wrong."),
    ("en", "ご注文ありがとうございます\nI have not received it."),
    ("en", "Confirmación de pedido\nWrong size, send a medium"),
    ("en", "Uw bestelling is verzonden\nStill nothing"),
    ("de", "Drucker geht nicht mehr\nError: connection refused"),
    ("de", "Kündigung"),
    (UNKNOWN_LANGUAGE, "enna order innum varala"),
    ("en", "São Paulo office wifi down"),
    ("en", "Zürich printer offline"),
    ("en", "Kraków warehouse scanner broken"),
    ("en", "Résumé upload fails"),
    ("en", "Café voucher rejected"),
    ("en", "Jalapeño sauce leaked"),
    ("en", "José Muñoz locked out"),
    ("en", "Password reset for Björn Åkesson"),
    ("en", "Laptop for Nguyễn Văn Đức"),
    ("en", "Access for Дмитрий Иванов"),
    ("en", "Card declined. Mit freundlichen Grüßen, Hans Müller"),
    ("en", "Invoice missing. Merci d'avance et bonne journée"),
    ("en", "Hola, refund please. Muchas gracias"),
    ("en", "Wrong size. Enviado desde mi iPhone"),
    ("en", "I cannot pay, and my screen only shows this: Zahlung wurde abgelehnt"),
    ("hi", "mera order abhi tak nahi aaya, please refund kar do"),
    ("hi", "payment ho gaya but order confirm nahi hua"),
    ("tl", "Hindi ko pa po natatanggap ang order ko, please help"),
    ("es", "mi order no ha llegado, please help"),
    ("de", "Drucker defekt"),
    ("de", "Falsche Rechnung"),
    ("de", "Rückerstattung"),
    ("de", "Drucker geht nicht, please help"),
    ("fr", "Imprimante cassée"),
    ("fr", "colis perdu"),
    ("es", "Factura duplicada"),
    ("pt", "senha expirada"),
    ("it", "Stampante guasta"),
    ("nl", "Wachtwoord vergeten"),
    ("pl", "Brak faktury"),
    ("zh", "VPN連線失敗 ERROR CODE 809 CONNECTION FAILED"),
    ("zh", "Outlook 闪退 error 0x800"),
    ("ja", "ログイン不可 Error: access denied"),
    ("ko", "VPN 접속 오류 Connection timed out"),
    ("ru", "Ошибка входа Invalid username or password"),
    ("de", "Passwort vergessen"),
    ("de", "Was kostet der Versand?"),
    ("de", "ICH WILL MEIN GELD ZURÜCK"),
    ("de", "Ich kann Call of Duty nicht installieren"),
    ("de", "Cannot log in\nSeit gestern komme ich nicht mehr in mein Konto."),
    ("de", LOG * 20 + "Warum startet der Dienst nicht mehr?"),
    ("nl", "Mijn account is geblokkeerd"),
    ("nl", "Wat is de status van mijn order?"),
    ("sv", "Jag kan inte logga in"),
    ("da", "Jeg vil have mine penge tilbage"),
    ("fr", "Je ne peux pas payer : Your session has expired. Please log in and try again."),
    ("es", 'No puedo entrar, me sale "You do not have permission to access this resource"'),
    ("pt", "Fui cobrado duas vezes\n" + LOG * 20),
    ("it", "Non riesco ad accedere"),
    ("it", "Come annullo l'ordine?"),
    ("nl", "Levering volgende week"),
    ("de", "Name falsch geschrieben"),
    ("zh", "Microsoft Office for Mac安装失败"),
    ("en", "Name change for 鈴木 Taro and Hanako"),
    ("fi", "Tilaukseni puuttuu edelleen"),
    ("tr", "Siparişim hâlâ gelmedi"),
    ("ru", "Возврат"),
    ("ar", "لا يعمل Google Play Store"),
    ("ja", "iPhoneのアプリが起動しません"),
    ("zh", "Order problem\n我的订单12345还没到"),
    ("ko", "로그인이 안 됩니다"),
    ("de", "Hallo\0 ich habe keine Rechnung bekommen"),
    (UNKNOWN_LANGUAGE, "ខ្ញុំមិនអាចចូលគណនីរបស់ខ្ញុំបានទេ"),
    (None, ""),
    (None, "12345"),
    (None, "???"),
    (None, "https://shop.example/de/konto/meine-bestellungen"),
]


@pytest.mark.parametrize(("language", "text"), CASES)
def test_the_language_is_that_of_the_senders_prose(language, text):
    assert languages_of([text]) == [language]


@pytest.mark.parametrize(
    "text",
    [
        "promo code",
        "VPN",
        "pwd reset pls",
        "SSO timeout",
        "no signal",
        "name typo",
        "wire transfer",
        "Okta MFA",
        "kubectl ingress 502",
        "Jira Confluence sync",
        "nginx cert expired",
        "Citrix VDI lag",
        "pasword resett",
        "wher is my parcle",
    ],
)
def test_a_terse_english_ticket_is_not_taken_for_another_language(text):
    assert languages_of([text]) in (["en"], [None])


def test_languages_are_named_where_eldc_has_no_wheel():
    tickets = ["Where is my parcel?", "Wo bleibt mein Paket?", "Siparişim gelmedi", "我的订单没到"]
    program = f"""
import sys
sys.modules["eldc"] = None
from worker.text.language import languages_of
print(*languages_of({tickets!a}))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program]).split() == b"en de tr zh".split()
    )


def test_only_the_ends_of_a_long_ticket_are_read():
    start, end = "Wo bleibt mein Paket? " * 20, "Bitte antworten Sie mir. " * 10
    assert languages_of([start + "Où est mon colis ? " * 50_000 + end]) == ["de"]


texts = st.sampled_from([text for _, text in CASES]) | st.text(st.characters(codec="utf-8"))


@given(st.lists(texts, max_size=6))
def test_a_tickets_language_does_not_depend_on_its_neighbours(chunk):
    assert languages_of(chunk) == [languages_of([text])[0] for text in chunk]


EN, DE, UNNAMED = "Where is my parcel?", "Wo bleibt mein Paket?", "ខ្ញុំមិនអាចចូលគណនីបានទេ"


@pytest.mark.parametrize(
    ("tickets", "expected"),
    [
        ([EN] * 90 + [DE] * 10 + ["123"] * 900, ("de", "en")),
        ([EN] * 5000 + [DE] * 10 + [UNNAMED], ("en",)),
        ([EN] * 10 + [DE], ("en",)),
        ([DE] * 2, ("de",)),
        ([EN] * 10 + [UNNAMED] * 10, ()),
        (["123"], ()),
    ],
)
def test_a_model_reads_the_languages_that_are_common_in_its_tickets(tickets, expected):
    assert common_languages(tickets) == expected
