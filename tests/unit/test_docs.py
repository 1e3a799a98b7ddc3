"""The docs name things that exist, and leave out no setting or reason."""

import re
from pathlib import Path

from pydantic import BaseModel

from emberbox_agent.settings import Settings
from emberbox_api.status import Reason

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_each_guarantee_names_a_test_that_exists():
    named = re.findall(
        r"`([\w/]+\.py)(?:::(\w+))?`", page("reference/guarantees.md") + page("reference/performance.md")
    )
    assert len(named) > 20
    for file, test in named:
        assert f"def {test or 'test_'}" in (ROOT / "tests" / file.removeprefix("tests/")).read_text()


def settings_of(model, prefix=""):
    model.model_rebuild()
    for field in model.model_fields.values():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from settings_of(field.annotation, f"{field.alias}.")
        else:
            yield f"{prefix}{field.alias}"


def test_each_setting_and_each_reason_is_explained():
    assert [
        name for name in settings_of(Settings) if f"`{name}`" not in page("reference/configuration.md")
    ] == []
    assert [reason for reason in Reason if f"`{reason}`" not in page("reference/conditions.md")] == []


def test_each_link_leads_somewhere():
    for source in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", source.read_text()):
            target = source.parent / file if file else source
            assert target.exists(), source
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^-\w]", "", each.lower().replace(" ", "-")) for each in headings], (
                source
            )


def test_the_index_lists_each_page():
    pages = {str(path.relative_to(ROOT / "docs")) for path in ROOT.glob("docs/**/*.md")} - {"README.md"}
    assert set(re.findall(r"\]\((.*?)\)", page("README.md"))) == pages
