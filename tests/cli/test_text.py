"""Delimited text gives the clean file's result, or a message with the option that does."""

import io
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

MODEL = ("--model", "weight ~ income + smoker + site")


def cells_of(text, **options):
    return pd.read_csv(io.StringIO(text), dtype=object, na_filter=False, **options)


def changed(name, change, **options):
    def write(frame):
        column = frame[name].map(lambda cell: cell and change(cell))
        return frame.assign(**{name: column}).to_csv(index=False, **options)

    return write


def gaps(name, code):
    return lambda frame: frame.replace({name: {"": code}}).to_csv(index=False)


def edited(edit):
    return lambda frame: edit(frame.to_csv(index=False))


def grouped(mark):
    return changed("income", lambda cell: f"{int(cell):,}".replace(",", mark))


HARMLESS = {
    "byte-order mark": edited(lambda text: "\ufeff" + text),
    "CRLF": edited(lambda text: text.replace("\n", "\r\n")),
    "CR": edited(lambda text: text.replace("\n", "\r")),
    "blank lines": edited(lambda text: text.replace("\n", "\n\n")),
    "spaces": edited(lambda text: text.replace(",", " , ")),
    "trailing separator": edited(lambda text: text.replace("\n", ",\n")),
    "bare separators below": edited(lambda text: text + ",,,,\n,,,,\n"),
    "decomposed accent": edited(lambda text: text.replace("ü", "u\u0308", 1)),
    "NA among numbers": gaps("weight", "NA"),
    "exponents": changed("weight", lambda cell: f"{float(cell):e}"),
}
# The file, words of the message, and the options that make it the clean file.
AMBIGUOUS = {
    "semicolons": (lambda f: f.to_csv(index=False, sep=";"), "--sep ';'", "--sep ';'"),
    "tabs": (lambda f: f.to_csv(index=False, sep="\t"), "--sep tab", "--sep tab"),
    "decimal comma": (changed("weight", lambda c: c.replace(".", ",")), "--decimal", "--decimal ,"),
    "thousands commas": (grouped(","), "--thousands ,", "--thousands ,"),
    "thousands spaces": (grouped("\u202f"), "--thousands space", "--thousands space"),
    "title": (edited(lambda text: "Survey of 2024\n\n" + text), "--header", "--header 3"),
    "padded title": (edited(lambda text: "Survey,,,,\n" + text), "--header", "--header 2"),
    "title and gap": (edited(lambda text: "Survey,,,,\n,,,,\n" + text), "--header 3", "--header 3"),
    "units": (edited(lambda text: text.replace("\n", "\n,EUR,kg,,\n", 1)), "--skip", "--skip 2"),
    "total": (edited(lambda text: text + "Total,5,6,,\n"), "--rows 20", "--rows 20"),
    "note": (edited(lambda text: text + "Source: own data,,,,\n"), "--rows 20", "--rows 20"),
    "empty row": (
        edited(lambda text: text.replace("\n", "\n,,,,\n", 1)),
        "--empty-rows",
        "--empty-rows drop",
    ),
    "dot": (gaps("weight", "."), "--na weight=.", "--na ."),
    "-99": (gaps("income", "-99"), "--na income=-99", "--na -99"),
    "999.0": (gaps("weight", "999.0"), "--na weight=999", "--na weight=999"),
    "NA among text": (gaps("smoker", "NA"), "--not-na smoker=NA", "--na NA"),
    "? among text": (gaps("smoker", "?"), "--na 'smoker=?'", "--na ?"),
    "repeated name": (
        edited(lambda text: text.replace("income", "site")),
        "--rename 2=NAME",
        "--rename 2=income",
    ),
    "blank name": (edited(lambda text: text[4:]), "--rename 1=NAME", "--rename 1=site"),
    "no names": (
        lambda f: f.to_csv(index=False, header=False),
        "--header 0",
        "--header 0 --rename 1=site --rename 2=income --rename 3=weight --rename 4=smoker",
    ),
    "day first": (
        changed("day", lambda cell: "/".join(cell.split("-")[::-1])),
        "day=date:%d/%m/%Y",
        "--type day=date:%d/%m/%Y",
    ),
}


@pytest.mark.parametrize("write", HARMLESS.values(), ids=HARMLESS)
def test_harmless_forms_give_the_clean_result(command, table, write):
    Path("a.csv").write_bytes(write(table).encode())
    assert command.impute("a.csv", *MODEL).out == command.impute("clean.csv", *MODEL).out


@pytest.mark.parametrize(("write", "words", "cure"), AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_ambiguous_forms_name_the_option_that_cures_them(command, table, write, words, cure):
    Path("a.csv").write_bytes(write(table).encode())
    assert words in command.error("impute", "a.csv")
    cured = command.impute("a.csv", *MODEL, *shlex.split(cure))
    assert cured.out == command.impute("clean.csv", *MODEL).out


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["980", "1.250", "2.500"], "--thousands ."),
        (["1,5", "2,5", "1,5"], "--decimal"),
        (["$5", "$6", "$5"], "'$5'"),
        (["5%", "6%", "5%"], "'5%'"),
        (["(5)", "6", "7"], "'(5)'"),
        (["1", "2", "unknown"], "--na x=unknown"),
        (["1", "2", "<5"], "'<5'"),
        (["1", "2", "inf"], "'inf'"),
        (["1", "2", "1e999"], "infinite"),
        (["1", "2", "３"], "'３'"),
        (["1", "x", "2"], "repeats the column names"),
        ([f"{k} kg" for k in range(8)], "'0 kg'"),
        (["1", "2", "9", "9"], "--na x=9"),
        (["1", "2", "3", "97", "98", "99"], "--na x=97"),
        (["18", "50", "85", "99", "99", "99"], "--na x=99"),
        ([*map(str, range(0, 30000, 2000)), "9999", "9999", "9999"], "--na x=9999"),
        (["Yes", "yes", "no"], "'Yes' and 'yes'"),
        (["3 Jan 2024", "4 Jan 2024"], "date:"),
        (["2024-02-30", "2024-02-01"], "'2024-02-30'"),
    ],
)
def test_numbers_and_dates_are_never_read_as_text(command, cells, words):
    pd.DataFrame({"x": cells, "y": range(len(cells))}).to_csv("a.csv", index=False)
    assert words in command.error("pattern", "a.csv")


@pytest.mark.parametrize(
    ("cells", "options", "kind"),
    [
        (["20-39", "40-59", "<20"], "", "category (3)"),
        (["T1", "T2", "10 mg"], "", "category (3)"),
        (["-1", "0", "1", "-1"], "", "integer"),
        (["97", "98", "99", "90", "80"], "", "integer"),
        (["1.250", "2.500", "3.125"], "", "number"),
        (["EU", "NA", "AS"], "--not-na NA", "category (3)"),
        (["1", "2", "-99"], "--not-na x=-99", "integer"),
        (["1", "2", "3+"], "--type x=category", "category (3)"),
        (["1", "2", "10"], "--type x=ordered", "ordered (3)"),
        (["980", "1.250"], "--decimal , --thousands .", "integer"),
        ([f"{k:03d}" for k in range(9)], "", "text"),
    ],
)
def test_types(command, cells, options, kind):
    pd.DataFrame({"x": cells, "y": range(len(cells))}).to_csv("a.csv", index=False)
    shown = command.ok("pattern", "a.csv", *options.split()).out
    assert re.search(rf"^x +{re.escape(kind)} +0$", shown, re.M)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a,b,c\n1,2,3\n4,5\n", "Line 3 has 2 cells"),
        ("a,b\n1,2,3\n4,5,6\n", "Line 2 has 3 cells"),
        ('a,b\n1,"x\ny"\n2,"z\n3,w\n', "Line 4 cannot be split"),
        ("a b\n1 2\n", "--sep space"),
        ("a,b\n1,2\n,\n3,4\n", "Line 3 holds no values"),
        ("a,b\n", "no rows"),
        ("", "empty"),
    ],
)
def test_broken_tables_name_the_line(command, text, words):
    Path("a.csv").write_text(text)
    assert words in command.error("pattern", "a.csv")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_kept(command, table, encoding):
    Path("a.csv").write_text(table.to_csv(index=False), encoding=encoding)
    assert "--encoding" in command.error("pattern", "a.csv")
    command.impute("a.csv", "--encoding", encoding, "-o", "out.csv")
    assert Path("out.csv").read_text(encoding=encoding) == command.impute("clean.csv").out


@pytest.mark.parametrize("method", ["pmm", "norm"])
def test_observed_cells_stay_and_imputed_ones_follow_them(command, table, method):
    table["id"] = [f"{k:03d}" for k in range(20)]
    table["big"] = [str(10**24 + k) for k in range(20)]
    table["code"] = ["", "007", "012", "+31"] + ["020", "007"] * 8
    table["note"] = ['a "b"', "c,d", "e\nf", "g\rh"] * 5
    table.to_csv("a.csv", index=False, lineterminator="\r\n")
    methods = [f"--method={name}={method}" for name in ("income", "weight", "code", "day")]
    command.impute("a.csv", *methods, "--type", "code=integer", "-o", "out.csv")
    long = cells_of(Path("out.csv").read_bytes().decode())
    assert long[".imp"].tolist() == [k for k in "012" for _ in range(20)]
    assert long[".id"].tolist() == [str(k + 1) for k in range(20)] * 3
    given = pd.concat([table] * 3, ignore_index=True)
    assert (long[table.columns].where(given != "", "") == given).all(axis=None)
    assert (long[table.columns][:20] == table).all(axis=None)
    styles = {
        "income": r"-?\d+",
        "code": r"[-+\d]\d\d",
        "day": r"\d{4}-\d\d-\d\d",
        "smoker": "yes|no",
    }
    styles["weight"] = r"\d+\.\d0" if method == "pmm" else r"\d+\.\d+"
    assert [
        name for name, style in styles.items() if not long[name][20:].str.fullmatch(style).all()
    ] == []


def test_the_long_form_keeps_the_marks_and_pools_as_the_run_did(command, table):
    Path("a.csv").write_bytes(
        changed("weight", lambda c: c.replace(".", ","), sep=";")(table).encode()
    )
    marks = ("--sep", ";", "--decimal", ",", *MODEL)
    pooled = command.impute("a.csv", *marks, "--method", "weight=norm", "-o", "out.csv").out
    assert cells_of(Path("out.csv").read_text("utf-8"), sep=";").weight[20:].str.contains(",").all()
    assert command.ok("pool", "out.csv", *marks).out == pooled


def test_a_carried_column_is_copied_and_predicts_nothing(command, table):
    table.assign(junk=["-99", "n/a", "", "7"] * 5, none="").to_csv("a.csv", index=False)
    long = cells_of(command.impute("a.csv", "--carry", "junk", "--carry", "none").out)
    assert long.junk.tolist() == ["-99", "n/a", "", "7"] * 15
    assert long.iloc[:, :-2].equals(cells_of(command.impute("clean.csv").out))


def as_r_writes(frame):
    def spelled(cell):
        return "NA" if not cell else cell if cell[0].isdigit() else f'"{cell}"'

    rows = [f'"{row[0] + 1}",' + ",".join(map(spelled, row[1:])) for row in frame.itertuples()]
    return "\n".join(['"",' + ",".join(map(spelled, frame)), *rows, ""])


def test_write_csv_of_r_needs_no_option(command, table):
    Path("a.csv").write_text(as_r_writes(table), encoding="utf-8")
    pooled = command.impute("a.csv", *MODEL, "-o", "out.csv").out
    table.to_csv("plain.csv", index_label="id")
    assert pooled == command.impute("plain.csv", *MODEL, "--carry", "id").out
    long = cells_of(Path("out.csv").read_text("utf-8"))
    assert long["row.names"].equals(long[".id"])
    Path("long.csv").write_text(as_r_writes(long.drop(columns="row.names")), encoding="utf-8")
    assert command.ok("pool", "long.csv", *MODEL).out == pooled


def test_quotes_tell_namibia_from_a_gap(command):
    frame = pd.DataFrame({"land": ["NA", "ZA", "", "an NA"] * 3, "y": list(map(str, range(12)))})
    Path("a.csv").write_text(as_r_writes(frame))
    assert "--not-na land=NA" in command.error("pattern", "a.csv")
    assert re.search(
        r"land +category \(3\) +3", command.ok("pattern", "a.csv", "--not-na", "NA").out
    )
    Path("a.csv").write_text('"land","y"\nNA,1\nZA,2\n')
    assert "--not-na land=NA" in command.error("pattern", "a.csv")


def test_only_a_whole_cell_is_the_gap_of_r(command):
    Path("a.csv").write_text('"id","y"\n' + "".join(f"NA-{k % 2},{k}\n" for k in range(8)))
    assert "0,2,NA-1,1" in command.impute("a.csv").out


def test_two_numbers_on_the_lines_of_one_cell_are_no_number(command, table):
    table.loc[0, "weight"] = "70\n71"
    table.to_csv("two.csv", index=False)
    assert "'70\\n71'" in command.error("pattern", "two.csv")


@pytest.mark.parametrize("twin", ["Bern.", "\uff22\uff45\uff52\uff4e"])
def test_a_label_typed_another_way_is_no_level_of_its_own(command, table, twin):
    table.loc[0, "site"] = twin
    table.to_csv("twin.csv", index=False)
    assert f"both {twin!r} and 'Bern'" in command.error("pattern", "twin.csv")
    assert "category (4)" in command.ok("pattern", "twin.csv", "--type", "site=category").out


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["2020-01-02", "9999-12-31", "1583-01-01"], ()),
        (["2020-01-02 10:30:00", "9999-12-31 23:59:59", "1583-01-01 00:00:00"], ()),
        (["02/01/2020", "31/12/9999", "01/01/1583"], ("--type", "x=date:%d/%m/%Y")),
    ],
)
def test_far_dates_are_read_and_written_back(command, cells, options):
    pd.DataFrame({"x": [*cells * 4, ""], "y": range(13)}).to_csv("a.csv", index=False)
    command("impute", "a.csv", "-m", "2", "--method", "sample", "-o", "b.csv", *options)
    assert set(pd.read_csv("b.csv").x.dropna()) == set(cells)


def test_a_percent_sign_may_separate_cells_or_stand_in_them(command, table):
    table = table.assign(note=["5%", "%s", "a\nb", "%%"] * 5)
    table.to_csv("a.csv", index=False, sep="%")
    command.impute("a.csv", "--sep", "%", "--carry", "note", "-o", "out.csv")
    long = pd.read_csv("out.csv", sep="%", dtype=object, keep_default_na=False)
    assert long.iloc[:20, 2:].to_numpy().tolist() == table.to_numpy().tolist()
    assert list(long.note) == list(table.note) * 3
