"""Model-written text that calibration runs. Changing it changes the engine's scores slightly."""

_SHORT = (
    "Why is there a second payment of $18.40 on my March invoice?",
    "app freezes on the login screen since yesterday's update :(",
    "How do I change the email address on my profile?",
    "Tracking says delivered but nothing is on my porch.",
    "The boots are a size too small, can I swap them for a 42?",
    "Does the travel kettle work on 110 volts?",
    "Forty minutes on hold and then you hung up on me. Unbelievable.",
    "Priya at the help desk was wonderful, please tell her so!",
    "GET ME A SUPERVISOR NOW OR MY LAWYER WILL BE IN TOUCH!!!",
    "We are a marketing agency and would love to schedule a quick call.",
    "It's fine I guess, not quite what the photos showed.",
    "Is the exchange rate fixed when I send the money or when it lands?",
    "@support any news on case #77310? https://example.com/c/77310",
    "Error 0x80070005 when I export to CSV (v4.2.1, Windows 11)",
    "hello?",
    "Late again, but the driver was kind and the food was still warm.",
    "Please close my account and delete my data.",
    "Can I pay in three instalments, and is there a fee for that?",
    "my new card hasnt come yet, how long does it normally take",
    "Not bad. The battery could be better, though I'd probably buy it again.",
    "Mein Paket ist seit zwei Wochen unterwegs. Wo bleibt es?",
    "No puedo entrar en mi cuenta y necesito la factura de abril.",
    "注文した商品がまだ届きません。",
    "Where do I find the serial number?",
)
_LONG = (
    "In January I moved house and asked you to transfer my broadband to the new address. The "
    "engineer was booked for the 14th and never came. A second visit was arranged for the 22nd, "
    "and he told me that the cabinet in our street was full. Since then I have been billed "
    "every month, 34.99 each time, for a line that does not exist. I rang on 02/03 and again on "
    "02/19, and both times I was promised a credit within five working days. Last week a letter "
    "came from a collection agency. I have been a customer for nine years and have never missed "
    "a payment. I would like the charges reversed, the agency called off, and written "
    "confirmation that my credit file has not been marked. Copies of the letters are attached.",
    "Hi team,\n\nWe upgraded our workspace to the business plan on Monday and most of it works "
    "well. The new dashboards are a real improvement, and our analysts like the scheduled "
    "reports. Two things are puzzling us. First, single sign-on sends some users round in a "
    "loop, but only in Safari. Second, the API returns 429 after about 50 requests a minute, "
    "although the pricing page says 600. Is there a setting that we have missed? It is not "
    "urgent, but we go live at the end of the quarter.\n\nMany thanks,\nOperations",
    "I applied to refinance my loan and was told that the rate was locked for sixty days. The "
    "bank then asked for the same pay slips three times, lost the valuation, and let the lock "
    "expire. Under the terms that I signed, section 4(b), an extension is free when the delay is "
    "the lender's. They now want $1,250.00 for it. When I disputed this, a representative said "
    "that the notes on the account showed no such call. I also found an inquiry on my report "
    "from a company that I do not recognise, and an old balance listed twice. I request an "
    "investigation and a corrected statement.",
)
SAMPLE_TEXTS = (*_SHORT, *_LONG, " ".join(_LONG[::-1]))
