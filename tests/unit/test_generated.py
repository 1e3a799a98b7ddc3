from pathlib import Path

from emberbox_api import crd, generate

CRDS = Path(__file__).parents[2] / "crds"


def test_the_crds_are_up_to_date():
    names = {*generate.files(), *(path.name for path in CRDS.glob("*.yaml"))}
    assert {name: (CRDS / name).read_text() for name in names} == generate.files(), "run `make generate`"


def undescribed(schema, path):
    for name, field in schema.get("properties", {}).items():
        if "description" not in field:
            yield f"{path}.{name}"
        yield from undescribed(field.get("items", field), f"{path}.{name}")


def test_every_field_is_described_and_a_new_object_does_not_look_healthy():
    for definition in crd.definitions():
        schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        assert list(undescribed(schema, "")) == [".kind", ".metadata", ".apiVersion"]
        if definition["spec"]["names"]["kind"] != "Orphan":
            assert schema["properties"]["status"]["default"] == {"observedGeneration": -1}
