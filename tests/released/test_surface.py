import argparse

import pytest

from tests.released import surface


@pytest.fixture(scope="module")
def now():
    return surface.describe()


def test_nothing_that_the_manual_showed_has_gone_or_changed(now):
    assert list(surface.breaks(surface.read_pin(), now)) == []


def test_whatever_is_new_was_pinned_on_purpose(now):
    pinned, now = surface.read_pin(), surface.shown(now)
    new = [(owner, name) for owner in now for name in now[owner] if pinned.get(owner, {}).get(name) != now[owner][name]]
    assert not new, "If users are to rely on this from now on, run `make pin`."


def test_every_listed_member_exists(now):
    listed = {place.replace(":", "."): names for place, names in surface.MEMBERS.items()}
    listed |= {title: names for title, (_, names) in surface.HANDED_OUT.items()}
    assert [(owner, name) for owner in listed for name in listed[owner].split() if name not in now[owner]] == []


@pytest.mark.parametrize(
    ("later", "complaint"),
    [
        (lambda a, b=1, d=2, *, c=None, e=3: 0, None),
        (lambda a=0, b=1, c=None: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, d=2, b=1, *, c=None: 0, "b has lost `position 1`"),
        (lambda a, *, b=1, c=None: 0, "b has lost `position 1`"),
        (lambda a, b=2, *, c=None: 0, "b has lost `default 1`"),
        (lambda a, b=1, *, c: 0, "c is now required"),
        (lambda a, b=1, *, c=None, d: 0, "d is now required"),
    ],
)
def test_a_signature_may_only_grow(later, complaint):
    before, after = ({"f": surface.parameters(one)} for one in (lambda a, b=1, *, c=None: 0, later))
    assert list(surface.breaks(before, after)) == ([f"f: {complaint}"] if complaint else [])


@pytest.mark.parametrize(
    ("later", "is_kept"),
    [
        ({"choices": "abc"}, True),
        ({}, True),
        ({"choices": "ac"}, False),
        ({"choices": "ab", "required": True}, False),
        ({"action": "store_true"}, False),
    ],
)
def test_the_pin_is_refreshed_only_if_a_flag_takes_what_it_took_or_the_changelog_names_it(tmp_path, later, is_kept):
    def command(**options):
        parser = argparse.ArgumentParser("tool")
        parser.add_argument("--model", **options)
        parser.add_argument("--only-in-help")
        return {owner: {name: list(own[name]) for name in own} for owner, own in surface.commands(parser)}

    (changelog := tmp_path / "changelog.md").write_text("A model is faster.")
    surface.refresh(command(choices="ab"), pin := tmp_path / "pin.yaml", changelog)
    if not is_kept:
        with pytest.raises(SystemExit, match="--model"):
            surface.refresh(command(**later), pin, changelog)
        assert surface.read_pin(pin) == surface.shown(command(choices="ab"))
        changelog.write_text("`--model` has changed.")
    surface.refresh(command(**later), pin, changelog)
    flags = surface.read_pin(pin)["$ tool"]
    assert flags["--model"] == command(**later)["$ tool"]["--model"] and "--only-in-help" in flags
