import json
import math
import os
import random
import subprocess
import sys

import numpy as np
import pytest

import jaxpo
from jaxpo import InputError
from jaxpo.benchmarks.webshop import catalogue, products, ranking, webshop
from jaxpo.benchmarks.webshop.goals import goals
from jaxpo.errors import Unavailable
from tests import helpers
from tests.benchmarks.fixtures import webshop as fixture

pytest.importorskip("nltk")

SPLITS = ("test", "validation", "train")
KETTLE = {
    "instruction": "a kettle",
    "asin": "K1",
    "attributes": ["auto shutoff", "cordless"],
    "options": ["navy blue", "2 litre"],
    "price_limit": 30,
}
LAMP = {"instruction": "a lamp", "asin": "L1", "attributes": ["dimmable"], "options": [], "price_limit": 30}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    fixture.write_products(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def shops(tmp_path_factory):
    """Importing spaCy takes seconds, so the tests that need it are among the longer ones."""
    pytest.importorskip("spacy")
    fixture.write_fixture(folder := tmp_path_factory.mktemp("data"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXPO_DATA", str(folder))
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        return {size: webshop(products=size) for size in ("1000", "all")}


def play(shop, row, *actions):
    state, feedbacks = shop.reset(row)[0], []
    for action in actions:
        state, feedback = shop.step(state, action)
        feedbacks.append(feedback)
    return feedbacks


def by_the_expert(shop, row):
    state, actions = shop.reset(row)[0], []
    for _ in range(shop.turns):
        actions.append(shop.expert(state))
        state, feedback = shop.step(state, actions[-1])
        assert feedback.valid
        if feedback.done:
            break
    return [action[8:-9] for action in actions], feedback.reward


def test_products_are_read_as_webshop_reads_them(monkeypatch):
    monkeypatch.setattr(products, "_READ", 7)  # so that every product is cut in the middle
    shop = catalogue.Catalogue("1000")
    kettle, small, travel, scarf = map(shop.product, ("K1", "K2", "K3", "S1"))
    assert kettle.name == "Tall Steel Kettle"
    assert kettle.options == {"color": ["navy blue", "red | white"], "size": ["1 litre", "2 litre"]}
    assert small.options == {"color": ["sky blue"]} and scarf.query == "scarves"
    assert [one.price_tag for one in (kettle, small, travel, scarf)] == ["$24.5", "$1030.0", "$12.0 to $18.0", "$100.0"]
    assert (kettle.price, small.price, scarf.price) == (24.5, 1030, 100) and 12 < travel.price < 18
    assert sorted(shop.search("kettles")) == ["K1", "K2", "K3"]
    assert shop.search("pouring") == shop.search("navy") == ["K1"]
    assert shop.search("zirconium") == shop.search("the") == shop.search("'; --") == []


def test_goals_come_in_webshops_order_and_splits():
    rows = [row for split in SPLITS for row in goals(split)]
    assert [len(goals(split)) for split in SPLITS] == [500, 1000, 4 + 1 + 1 + 25 * 61 - 1500]
    places = list(range(len(rows)))
    random.seed(233)
    random.shuffle(places)
    unshuffled = [row for _, row in sorted(zip(places, rows, strict=True))]
    assert [row["asin"] for row in unshuffled[:7]] == ["K1"] * 4 + ["K2", "S1", "M00"]
    second, limit = unshuffled[1], unshuffled[1]["price_limit"]
    assert second["options"] == {"color": "navy blue", "size": "2 litre"}
    assert second["instruction"] == (
        f"Find me a quiet kettle with color: navy blue, and size: 2 litre, and price lower than {limit}.00 dollars"
    )
    assert unshuffled[4]["instruction"] == "Find me a small kettle with color: sky blue"  # it costs over $980
    assert {row["price_limit"] for row in rows if row["asin"] < "M99" and row["asin"] != "K2"} == {40, 50, 60}


def test_the_full_shop_has_the_goals_that_people_wrote_with_attributes():
    rows = [row for split in SPLITS for row in goals(split, products="all")]
    [kettle] = [row for row in rows if row["asin"] == "K1"]
    assert len(rows) == 1 + 25 * 61 and kettle["options"] == ["navy blue", "2 litre"]
    assert kettle["instruction"].startswith("a kettle that turns itself off, the big blue one, and price lower than")


def test_words_and_scores_are_lucenes():
    assert ranking.words("The Men's 6.5-oz U.S.A. T-shirts, 1,000 possibly") == [
        *("men", "6.5", "oz", "u.s.a", "t", "shirt", "1,000", "possibl")
    ]
    lengths = np.array([10, 40, 41, 309])  # Lucene keeps the last two as 40 and 280
    terms = ranking.length_terms(lengths)
    np.testing.assert_allclose(terms, [0.9 * (0.6 + 0.4 * length / 100) for length in (10, 40, 40, 280)])
    np.testing.assert_allclose(ranking.weights(np.array([3]), terms[:1], 4), math.log(10 / 3) * 3 / (3 + 0.576))


def test_the_ranking_is_the_same_in_any_batches_and_has_at_most_fifty(folder, monkeypatch):
    many = [fixture.scraped(f"A{n:02}", "mug " * (1 + n // 40) + "tall " * (n % 2)) for n in reversed(range(60))]
    fixture.write_products(folder, many)
    monkeypatch.setattr(catalogue, "_BATCH", 7)
    expected = [*range(40, 60, 2), *range(41, 60, 2), *range(0, 40, 2), *range(1, 20, 2)]
    assert catalogue.Catalogue("1000").search("mug") == [f"A{n:02}" for n in expected]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(fixture.PRODUCTS)[:-30], "damaged or unfinished JSON"),
        (json.dumps(fixture.PRODUCTS)[:-1], "damaged or unfinished JSON"),
        ("<html>Quota exceeded", "is not WebShop's file"),
        ("[]", "has no products"),
        ('[{"asin": "A"}]', "product 1 is not in WebShop's format: it has no 'customization_options'"),
    ],
)
def test_a_bad_file_is_named_and_leaves_no_index(folder, content, message):
    (folder / "webshop/items_shuffle_1000.json").write_text(content)
    with pytest.raises(InputError, match=message):
        goals("test")
    assert not [path for path in folder.glob("cache/jaxpo/indexes/webshop*") if path.is_dir()]


def test_what_is_missing_is_named(folder):
    (folder / "webshop/items_human_ins.json").unlink()
    with pytest.raises(Unavailable, match=r"items_human_ins.json is missing.*setup.sh -d all"):
        goals("test", products="all")
    with pytest.raises(Unavailable, match=r"en_core_web_sm is missing.*spacy download"):
        webshop()
    with pytest.raises(InputError, match="must be 1000 or all"):
        goals("test", products="100")


@pytest.mark.integration
def test_pages_read_as_in_webshops_text_mode(shops):
    shop, top = shops["1000"], "Instruction: [SEP] a kettle [SEP] Back to Search [SEP] "
    home = "WebShop [SEP] Instruction: [SEP] a kettle [SEP] Search\nActions: search[words]"
    assert shop.reset(KETTLE)[1].endswith(home)
    clicked = ("K1", "Features", "< Prev", "description", "< prev", "reviews", "< prev", "< prev", "Back to Search")
    seen = [one.text for one in play(shop, KETTLE, "search[Tall]", *(f"click[{label}]" for label in clicked))]
    results = f"{top}Page 1 (Total results: 1) [SEP] Next > [SEP] K1 [SEP] Tall Steel Kettle [SEP] $24.5"
    assert seen[0] == seen[8] == f"{results}\nActions: click[back to search], click[next >], click[k1]"
    item = "< Prev|color|navy blue|red / white|size|1 litre|2 litre|Tall Steel Kettle|Price: $24.5|Rating: N.A."
    item = f"{item}|Description|Features|Reviews|Buy Now".replace("|", " [SEP] ").replace("/", "|")
    assert seen[1] == seen[3] == seen[5] == seen[7] and seen[1].startswith(f"{top}{item}\n")
    assert seen[2].startswith(f"{top}< Prev [SEP] Cordless pouring [SEP] Hidden zirconium element\n")
    assert seen[4].startswith(f"{top}< Prev [SEP] It boils quietly.\n") and seen[6].startswith(f"{top}< Prev\n")
    assert seen[9] == home
    paged = [one.text for one in play(shop, KETTLE, "search[mug]", *["click[next >]"] * 3, "click[< prev]")]
    assert [text.count("Tea Mug") for text in paged] == [10, 10, 5, 0, 5]
    assert "Page 2 (Total results: 25) [SEP] < Prev [SEP] Next > [SEP] M10" in paged[1]


@pytest.mark.integration
@pytest.mark.parametrize(
    "action", ["", "click[buy now]", "click[s1]", "click[< prev]", "search[]", "search[a[b]]", "k1"]
)
def test_an_action_that_the_page_lacks_changes_nothing(shops, action):
    before, after = play(shops["1000"], KETTLE, "Hm. <action>search[kettle]</action>", action)
    assert (after.text, after.valid, after.done, after.reward) == (before.text, False, False, 0) and before.valid


@pytest.mark.integration
@pytest.mark.parametrize(
    ("goal", "clicks", "score"),
    [
        # Two attributes, two options and the price make five parts.
        (KETTLE, ["k1", "navy blue", "2 litre"], 1),
        (KETTLE, ["k1", "red | white", "2 litre", "navy blue", "features", "< prev"], 1),
        (KETTLE, ["k1", "navy blue", "red | white"], 3 / 5),
        (KETTLE, ["k1", "navy blue", "2 litre", "< prev", "k1"], 3 / 5),  # leaving forgets the options
        (KETTLE, ["k1", "navy blue", "1 litre"], 1),  # 6 of 7 characters agree: 86, which is over 85
        (KETTLE | {"price_limit": 20}, ["k1", "navy blue", "2 litre"], 4 / 5),
        (KETTLE, ["k2", "sky blue"], 2 / 5),  # "auto shutoffs" and any blue; it is too dear
        (KETTLE, ["k3"], 3 / 5),  # both attributes are in its features
        # A template's option is matched with its name: "1 litre" against "2 litre size" falls short.
        (KETTLE | {"options": {"color": "navy blue", "size": "2 litre"}}, ["k1", "navy blue", "1 litre"], 4 / 5),
        (KETTLE | {"options": {"color": "navy blue", "size": "2 litre"}}, ["k1", "navy blue", "2 litre"], 1),
        # Only the price is met, so the score is half the type's match.
        (LAMP, ["k1"], 0),  # no noun in common
        (LAMP, ["h1"], 0.5 / 2),  # 1 of 5 nouns, and one category
        (LAMP, ["h2"], 1 / 2),  # 1 of 5 nouns, and two categories
        (LAMP | {"asin": "L2"}, ["h2"], 0.1 / 2),  # 1 of 11 nouns
        (LAMP | {"asin": "H1"}, ["l1"], 1 / 2),  # its only noun
    ],
)
def test_a_purchase_earns_the_score_worked_out_by_hand(shops, goal, clicks, score):
    actions = ["search[kettle spare lamp]", *(f"click[{label}]" for label in (*clicks, "buy now"))]
    *before, last = play(shops["1000"], goal, *actions)
    assert all(one.valid and not one.done and one.reward == 0 for one in before)
    assert last.done and last.reward == pytest.approx(score)


@pytest.mark.integration
@pytest.mark.parametrize("size", ["1000", "all"])
def test_the_expert_earns_the_full_score(shops, size):
    rows = [row for split in SPLITS for row in goals(split, products=size)]
    rows = [row for number, row in enumerate(rows) if number < 10 or not row["asin"].startswith("M")]
    assert {by_the_expert(shops[size], row)[1] for row in rows} == {1}
    with pytest.raises(InputError, match=rf"Give --env.products {size}"):
        shops["all" if size == "1000" else "1000"].reset(rows[0])


@pytest.mark.integration
def test_the_expert_turns_pages_and_falls_back_on_the_name(shops):
    mug = LAMP | {"instruction": "a mug", "asin": "M12", "attributes": ["glazed"], "options": ["300 ml"]}
    expected = ["search[a mug]", "click[next >]", "click[m12]", "click[300 ml]", "click[buy now]"]
    assert by_the_expert(shops["1000"], mug) == (expected, 1)
    assert by_the_expert(shops["1000"], mug | {"instruction": "a cup"})[0][:2] == ["search[tea mug 12]", "click[m12]"]


@pytest.mark.integration
def test_success_is_all_or_nothing_and_the_score_is_logged(shops):
    def episode(*clicks):
        feedbacks = play(shops["1000"], KETTLE, "search[kettle]", *(f"click[{label}]" for label in clicks))
        turns = tuple(jaxpo.Turn((), (), feedback=one) for one in feedbacks)
        return jaxpo.Episode((0, 0), jaxpo.Task(KETTLE, ""), turns, ending="done" if feedbacks[-1].done else "turns")

    reward = jaxpo.rewards.load_reward("webshop_success")
    assert reward(episode("k1", "navy blue", "2 litre", "buy now")) == {"reward": 1, "task_score": 1}
    assert reward(episode("k1", "buy now")) == {"reward": 0, "task_score": 0.6}
    assert reward(episode("k1", "navy blue", "2 litre")) == {"reward": 0, "task_score": 0}


# In a process of its own, since a Java machine takes over the signals and never ends.
_LUCENE = """
import json, sys
from pyserini.pyclass import autoclass
folder, flags = sys.argv[1], "-collection JsonCollection -generator DefaultLuceneDocumentGenerator -threads 1"
indexer = autoclass("io.anserini.index.IndexCollection")
indexer.main([*flags.split(), "-input", f"{folder}/in", "-index", f"{folder}/out"])
searcher = autoclass("io.anserini.search.SimpleSearcher")(f"{folder}/out")
found = [[hit.docid for hit in searcher.search(query, 50)] for query in json.load(sys.stdin)]
with open(f"{folder}/found.json", "w") as file:
    json.dump(found, file)
"""


@pytest.mark.slow
def test_the_ranking_is_pyserinis(folder):
    """MuSiQue's paragraphs stand in for products, and its questions for searches."""
    if not (path := os.environ.get("JAXPO_TEST_PYSERINI")):
        pytest.skip("JAXPO_TEST_PYSERINI does not name a folder with pyserini 0.17.0 and pyjnius, which need Java")
    rows = json.loads(helpers.public_data("musique/musique_train.json").read_text())
    texts = sorted({(one["title"], one["paragraph_text"]) for row in rows for one in row["paragraphs"]})
    items = [fixture.scraped(f"P{n}", title) | {"full_description": text} for n, (title, text) in enumerate(texts)]
    fixture.write_products(folder, items)
    (folder / "in").mkdir()
    documents = [{"id": f"P{n}", "contents": f"{title} {text}".lower()} for n, (title, text) in enumerate(texts)]
    helpers.write_rows(folder / "in/documents.jsonl", documents)
    queries = [one["question"].lower() for row in rows for one in (row, *row["question_decomposition"])]
    command = [sys.executable, "-c", _LUCENE, folder]
    subprocess.run(command, input=json.dumps(queries), text=True, check=True, env=os.environ | {"PYTHONPATH": path})
    theirs, ours = (
        json.loads((folder / "found.json").read_text()),
        list(map(catalogue.Catalogue("1000").search, queries)),
    )
    same = {k: sum(a[:k] == b[:k] for a, b in zip(ours, theirs, strict=True)) for k in (10, 50)}
    print(f"Of {len(queries)} searches in {len(texts)} texts, the same first k in order: {same}")
    assert same[10] == len(queries) and same[50] >= 0.99 * len(queries)
