import json

import pytest

from add_package.broker.address import Address
from add_package.cluster import state

MEMBER = {"spec": {"host": "pc", "port": 2200}, "known_hosts": None}
SAVED = {
    "version": 1,
    "url": Address("h", 1).url(),
    "process": [1, 0.0],
    "control_port": 1,
    "control_token": "t",
    "members": {"pc": {**MEMBER, "center_address": "", "address": ""}},
}


def load(fields):
    state.path().parent.mkdir()
    state.path().write_text(json.dumps(fields))
    return state.load()


def test_the_first_format_opens_and_is_saved_without_loss():
    loaded = load(SAVED)
    assert loaded.members["pc"].spec.port == 2200
    state.save(loaded)
    assert state.load() == loaded


@pytest.mark.parametrize(
    "damage", [{"control_port": "1"}, {"members": {"pc": MEMBER}}, {"url": "x"}, {"version": None}]
)
def test_a_field_that_is_wrong_or_missing_is_damage(damage):
    with pytest.raises(state.DamagedState, match="is damaged"):
        load(SAVED | damage)
