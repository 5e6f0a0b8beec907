from pathlib import Path

import pandas as pd
import pytest

from jaxcl import InputError
from jaxcl.config import Data
from jaxcl.data import sources, texts
from tests.models.sentences import topics

X, Y = topics()
TABLE = pd.DataFrame({"id": range(120), "Text": X, "label": Y})


def pairs(source, **settings):
    data = sources.load(Data(source=source, **settings))
    assert data.text_columns == ("text",)
    found = ((texts.from_rows(own.x[:]), own.y) for own in (data.train, data.test))
    return sorted((t, data.class_names[c]) for x, y in found for t, c in zip(x, y, strict=True))


def test_every_kind_of_file_gives_the_sentences_as_written():
    TABLE.to_csv("plain.csv", index=False)
    TABLE.to_csv("excel.csv", sep=";", encoding="cp1252", lineterminator="\r\n", index=False)
    TABLE[["label", "Text"]].to_csv("tabs.tsv", sep="\t", encoding="utf-16", index=False)
    TABLE.to_parquet("table.parquet")
    lines = TABLE.to_json(orient="records", lines=True, force_ascii=False)
    Path("lines.jsonl").write_text(lines + "\n", "utf-8-sig", newline="\r\n")
    for source in "plain.csv", "tabs.tsv", "table.parquet", "lines.jsonl":
        assert pairs(source) == sorted(zip(X, Y, strict=True))
    assert pairs("excel.csv", encoding="cp1252") == pairs("plain.csv")


def test_text_beside_other_columns_must_be_named():
    TABLE.assign(stars=[i % 7 for i in range(120)]).to_csv("mine.csv", index=False)
    with pytest.raises(InputError, match=r"line 2 .*data\.text_column=text"):
        pairs("mine.csv")
    with pytest.raises(InputError, match="no such column"):
        pairs("mine.csv", text_column="body")
    assert len(pairs("mine.csv", text_column="Text")) == 120


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\nhi,a\nho,b\n"so,a\nno,b\nsize 5",a\n', "line 4 opens a quote"),
        ("a.csv", 'label,text\na,hi\nb,ho\na,"so\nb,size 5"\n', "line 4 opens a quote"),
        ("a.csv", 'text,label\n"one\ntwo",a\n"so,a\nno,b\n', "line 4 opens a quote"),
        ("a.csv", 'text,label\n"one\ntwo",a\n,b\n', "line 4 has no value in the column text"),
        ("a.jsonl", '{"text": "hi", "label": 1}\n\n{"text": "h', "line 3 is not one object"),
        ("a.jsonl", '{"text": "hi", "label": 1}\n{"text": "ho"}', "line 2 has no value"),
    ],
)
def test_a_broken_row_is_refused_by_its_line(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        pairs(name)
