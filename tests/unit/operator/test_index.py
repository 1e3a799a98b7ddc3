from emberbox_operator.runtime.index import Index
from emberbox_operator.runtime.keys import Key

KEY = Key("Sandbox", "team", "dev")


def body(uid, owner=None):
    references = [{"uid": owner, "controller": True}] if owner else []
    return {
        "kind": "Sandbox",
        "metadata": {"namespace": "team", "name": "dev", "uid": uid, "ownerReferences": references},
    }


def test_a_late_deletion_spares_the_object_that_has_taken_the_name():
    index = Index()
    index.put(body("old"))
    index.put(body("new"))
    index.remove(body("old"))
    assert list(index.named(KEY)) == [body("new")]
    assert index.uids("Sandbox") == {"new"}


def test_an_object_is_filed_under_its_present_owner_only():
    index = Index()
    index.put(body("one", owner="first"))
    index.put(body("one", owner="second"))
    assert (index.owned_by("first"), index.owned_by("second")) == (set(), {KEY})
    index.remove(body("one"))
    index.remove(body("never seen"))
    assert (index.owned_by("second"), index.names()) == (set(), [])
