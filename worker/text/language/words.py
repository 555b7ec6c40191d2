"""Common words, which tell a language at a glance."""


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# English, and no everyday word of another language.
ENGLISH = _set("""
the and you your yours my it its this that these those they them their there she his him our with
without from about into out off up down after before because since until while than then when
where why what whats which who how if or but not any anything anyone some something someone each
every everything other another both either same such only just very too much many more most again
still yet already always never ever now today yesterday tomorrow ago soon here back away through
during between within though although however really currently recently instead have having
does doesn did didn isn wasn aren haven hasn hadn were being been would wouldn could couldn should
shouldn cannot can cant dont didnt doesnt might must going gone went got getting get need needs
needed wanted know knew think thought tell told said say says saying ask asked asking see seen
seems look looking looks show shows showing make made making take takes taken took taking give
gave given keep keeps kept use used using try tried trying work works working worked find found
send sent sending receive received pay paid paying payment payments buy bought call called calling
wait waiting came coming put lost stolen broken wrong missing failed declined denied please
thanks thank hello dear help like able unable sure good great right new old first next one two
three time times day days weeks month months year years hour hours way thing things money
amount charge charged charges fee fees refund refunded bill invoice purchase withdraw delivery
delivered shipping shipped arrive arrived return returned exchange change changed cancelled
canceled closed opened add added allowed pending issue issues reason answer number address
phone company customer people cards funds loan debt mortgage report letter happened happening
anymore free full price items statement identity verify verified currency contacted
nothing started turn book flight song weather food home house life claim law owe sold sell read
write long own well few less enough available myself
""")

# English words that other languages have or borrow, which say nothing either way.
SHARED = _set("""
a b c d e f g h i j k l m n o p q r s t u v w x y z ll re ve don won is in to of for on at as an
am be by do go he me no so us we was are has had her all also will want may over under let last hi
ok app apps account accounts card credit bank cash check email mail online password login pin
order top transaction service support problem error update information xx xxxx xxxxxxxx
come even week name transfer
""")

# Of other languages in the Latin script. A word with a letter outside ASCII needs no listing.
FOREIGN = _set("""
ich nicht kein keine mein meine meinen ist und der das dem ein eine einen mit auf bitte wird wurde
kann habe sie wir wie wo zu bei nach noch ik niet geen mijn het een van voor naar zijn kan heb wat
waar je jag inte och att ett mitt jeg ikke og det til har hvor les une des est pas mon mes vous
nous avec sur ne du et au el los las una por para que con mi mis es del puedo la le de en un se il
di che non sono mio mia ho da em um uma meu minha nie jest jak na od ja ei olen bir bu saya tidak
yang dan ang ng hallo hola bonjour ciao hej danke merci gracias grazie obrigado alle oder aber
auch warum mir mich uns sind haben geht dit deze ook maar bij uit nog graag wordt er eller fra med
som av mig vil ska qui ce cette suis votre pour dans como donde cuando pero esta este estoy
quiero tengo gli della delle questo posso voglio nao quero foi czy mam jsem
""")

# In names and addresses, the words that have no capital.
PARTICLES = _set("""
de del della dei degli di da das do dos du des la le les las los el al y e van von der den ten ter
het am an im zu bin rue avenue boulevard chemin impasse place via sur en
""")
