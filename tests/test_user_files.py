import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hipace_utils.cache import root
from hipace_utils.errors import HipaceError
from hipace_utils.families import wordnet
from hipace_utils.families.files import read_families, read_templates

WANTED = {"Fruit": ("crème brûlée", "null", "007"), "no": ("NA", "New York")}
CLEAN = "parent,child\nFruit,crème brûlée\nFruit,null\nFruit,007\nno,NA\nno,New York\n"
BOMB = "a0: &a0 [x, y]\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{b: *a{n}, c: *a{n}}}\n" for n in range(60)
)


def read(folder, text, name="families.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    families, omitted = read_families(folder / name)
    return {family.parent: family.children for family in families}, omitted


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").replace("parent", "PARENT"),
        CLEAN.replace(",", " , ").replace("\n", " \n,\n\n").replace("New York", "New\xa0York"),
        "My families; v2, final\n\n" + CLEAN,
        "".join(f"{n},{line},note\n" for n, line in enumerate(CLEAN.splitlines())),
        "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines()),
        CLEAN + CLEAN,
        CLEAN.replace("è", "e\u0300"),
    ],
)
def test_spreadsheet_exports_give_the_clean_result(tmp_path, text):
    assert read(tmp_path, text)[0] == WANTED


def test_json_and_yaml_keep_every_word_as_written_and_merge_repeated_parents(tmp_path):
    text = "Fruit: [crème brûlée, null]\nno:\n  - NA\n  - New York\nFruit: [007]\n"
    assert read(tmp_path, text, "f.YML")[0] == WANTED
    assert read(tmp_path, json.dumps(WANTED), "f.json")[0] == WANTED


@given(
    st.lists(
        st.text('ab,;"\t<=é', min_size=1).filter(lambda w: "\t" not in w), min_size=3, unique=True
    ),
    st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_quotes_comes_back(tmp_path_factory, words, separator):
    out = io.StringIO()
    rows = [("parent", "child"), *((words[0], word) for word in words[1:])]
    csv.writer(out, delimiter=separator).writerows(rows)
    assert read(tmp_path_factory.getbasetemp(), out.getvalue())[0] == {words[0]: tuple(words[1:])}


def test_what_is_left_out_is_listed_with_its_reason(tmp_path):
    _, omitted = read(tmp_path, CLEAN + "no,NA\nlone,one\n,orphan\nno,no\n")
    assert {o.item: o.reason for o in omitted} == {
        "no: NA": "repeated, so counted once (line 7)",
        "orphan": "no parent (line 9)",
        "no": "the child is its own parent (line 10)",
        "lone: one": "a family needs at least 2 children",
    }


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ("fruit,apple\nfruit,pear\n", "f.csv", "no header row"),
        (CLEAN + "fruit,apple,pear\n", "f.csv", "line 7: more cells"),
        (CLEAN + 'fruit,"apple\nfruit,pear\n', "f.csv", "Close its quotes"),
        (CLEAN.encode("latin-1"), "f.csv", "not UTF-8"),
        ("parent,child\n", "f.csv", "no family"),
        (CLEAN + "fruit,pear\n", "f.csv", "'Fruit' and 'fruit' are spelt nearly alike"),
        (CLEAN + "no,way\0\n", "f.csv", "control character"),
        ('["apple"]', "f.json", "must map each parent"),
        ('{"fruit": {"apple": 1}}', "f.json", "list of words"),
        ("fruit: apple, pear", "f.yaml", "list of words"),
        ("fruit: [apple", "f.yaml", "Cannot read"),
        ('parent,child,notes\np,a,\np,b,"not sure\np,c,\np,d,\n', "f.csv", "line 3: .*quotes"),
        ("parent,child,,\nmonth,January,February,March\n", "f.csv", "line 2: .*'February'"),
        (CLEAN + "007,no\nNA,Fruit\n", "f.csv", "cannot contain itself"),
        ('{"fruit": ["fig", "\\ud800"]}', "f.json", "lone surrogate"),
        ('{"a":' * 100_000, "f.json", "100 levels"),
        ("- " * 100_000, "f.yaml", "100 levels|nesting depth"),
        ("a: &a {b: *a}", "f.yaml", "counting its aliases"),
        (BOMB, "f.yaml", "counting its aliases"),
        ("parent,child\n" + "".join(f"p{n},a\n" for n in range(5001)), "f.csv", "5,000 families"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_file_gets_its_cause(tmp_path, text, name, cause):
    with pytest.raises(HipaceError, match=cause):
        read(tmp_path, text, name)


def test_a_file_at_the_limits_is_read_and_one_word_more_is_not(tmp_path):
    text = "parent,child\n" + "".join(f"p{n // 20},w{n}\n" for n in range(100_000))
    assert len(read(tmp_path, text)[0]) == 5000
    with pytest.raises(HipaceError, match="100,000 children"):
        read(tmp_path, text + "p0,more\n")


def test_templates_are_tidied_and_checked(tmp_path):
    path = tmp_path / "templates.txt"
    path.write_bytes(
        "\ufeffMy templates\r\n\r\n I saw {} \r\nI saw {}\r\nA {set} of {}.\r\n".encode()
    )
    templates, omitted = read_templates(path)
    assert templates == ["I saw {}", "A {set} of {}."]
    assert [omission.item for omission in omitted] == ["My templates", "I saw {}"]
    for text, cause in [("{} is", "come first"), ("a {} {}", "exactly one"), ("", "no template")]:
        path.write_text(text)
        with pytest.raises(HipaceError, match=cause):
            read_templates(path)


def test_other_columns_and_rows_that_stray_quotes_swallow_are_listed(tmp_path):
    text = 'Title\nparent,child,notes\np,a,good\np,b,"odd\np,c,\np,d,5"\np,e,\n'
    families, omitted = read(tmp_path, text)
    assert families == {"p": ("a", "b", "e")}
    assert [omission.item for omission in omitted] == ["Title", "p,c,", "p,d,5", "good, odd"]


def test_nested_and_overlapping_families_are_the_same_in_every_form(tmp_path):
    wanted = {"animal": ("dog", "pug", "collie", "cat"), "dog": ("pug", "collie")}
    wanted["pet"] = ("pug", "cat")
    tree = {"animal": {"dog": ["pug", "collie"], "cat": None}, "pet": ("pug", "cat")}
    forms = {
        "f.csv": "parent,child\nanimal,dog\nanimal,cat\ndog,pug\ndog,collie\npet,pug\npet,cat",
        "flat.yaml": "animal: [dog, cat]\ndog: [&a pug, collie]\npet: [*a, cat]",
        "list.yaml": "animal:\n- dog: [pug, collie]\n- cat\npet: [pug, cat]",
        "f.json": json.dumps(tree),
    }
    for name, text in forms.items():
        assert read(tmp_path, text, name) == (wanted, [])
    assert {family.parent: family.children for family in read_families(tree)[0]} == wanted


def test_python_values_meet_the_same_checks_and_limits():
    assert read_families({"one": {"b ", "a"}})[0][0].children == ("a", "b")
    assert read_templates(("I  saw {}",))[0] == ["I saw {}"]
    endless = {}
    endless["a"] = endless
    for reader, value, cause in [
        (read_families, {"fruit": "apple"}, "list of words"),
        (read_families, ["apple", "pear"], "must map each parent"),
        (read_families, {"a": list(map(str, range(1001)))}, "1,000 children"),
        (read_families, endless, "100 levels"),
        (read_templates, [f"{n} {{}}" for n in range(33)], "32 templates"),
        (read_templates, ["Q:\nA: {}"], "runs over lines"),
        (read_templates, ["\ud800 {}"], "lone surrogate"),
        (read_templates, [1], "list of templates"),
    ]:
        with pytest.raises(HipaceError, match=cause):
            reader(value)


def test_reading_wordnet_leaves_nltks_path_as_it_was():
    import nltk

    assert wordnet.reader().synsets("quickly", "r")
    assert not any(Path(folder).is_relative_to(root()) for folder in nltk.data.path)
