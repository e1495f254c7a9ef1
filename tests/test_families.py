import json

import pytest

from hipace_utils import lock
from hipace_utils.builtin import wordnet_families, wordnet_selection
from hipace_utils.errors import HipaceError
from hipace_utils.families import wordnet
from hipace_utils.families.family import vocabulary
from hipace_utils.model.info import paper_model


def test_the_locked_lists_are_what_wordnet_gives():
    assert wordnet_selection(paper_model()).families == wordnet_families(paper_model())


def test_wordnet_families_are_disjoint_hyponyms_of_their_parents():
    families = wordnet_families(paper_model())
    assert len(vocabulary(families)) == sum(1 + len(family.children) for family in families)
    for family in families:
        parent = wordnet.reader().synsets(family.parent, "n")[0]
        assert 4 <= len(family.children) <= 16
        for child in family.children:
            assert parent in wordnet.reader().synsets(child, "n")[0].hypernyms()


def test_every_noun_synset_is_kept_or_has_a_reason():
    found = wordnet_selection(paper_model())
    nouns_in_wordnet = 82_115
    assert (
        len(found.families) + len(found.dropped) + sum(found.screened.values()) == nouns_in_wordnet
    )


def test_an_edited_lock_is_refused(tmp_path):
    edited = json.loads(lock.PATH.read_text())
    edited["sections"]["estimators"]["other"] = "pc1"
    (tmp_path / "lock.json").write_text(json.dumps(edited))
    with pytest.raises(HipaceError, match="'estimators' was edited"):
        lock.read_lock(tmp_path / "lock.json")
