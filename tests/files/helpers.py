import csv
import io
import re
import zipfile

import openpyxl


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def workbook(*sheets):
    """After an empty first sheet. They are named Sheet1, Sheet2 and so on."""
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(saved)
    return saved.getvalue()


def with_shared_strings(book):
    """As Excel saves it. openpyxl writes each text into its cell."""
    strings, saved = [], io.BytesIO()

    def shared(found):
        strings.append(f"<si>{found[1]}</si>")
        return f't="s"><v>{len(strings) - 1}</v>'

    link = '<Relationship Id="s" Type="x/sharedStrings" Target="strings.xml"/></Relationships>'
    with zipfile.ZipFile(io.BytesIO(book)) as old, zipfile.ZipFile(saved, "w") as new:
        for name in old.namelist():
            xml = re.sub('(?s)t="inlineStr"><is>(.*?)</is>', shared, old.read(name).decode())
            new.writestr(name, xml.replace("</Relationships>", link) if "workbook" in name else xml)
        new.writestr("xl/strings.xml", f"<sst>{''.join(strings)}</sst>")
    assert strings
    return saved.getvalue()
