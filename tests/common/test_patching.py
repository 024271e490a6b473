import pytest

from speedtune.common.patching import attributes_restored, replaced


class Base:
    @staticmethod
    def answer():
        return "base"


class Child(Base):
    pass


@pytest.mark.parametrize("owner", [Base, Child, Child()], ids=["own", "inherited", "instance"])
@pytest.mark.parametrize("name", ["answer", "absent"])
def test_the_owner_is_as_it_was_even_after_an_error(owner, name):
    before = dict(vars(owner))
    with pytest.raises(KeyError), replaced(owner, name, 7):
        assert getattr(owner, name) == 7
        raise KeyError
    assert dict(vars(owner)) == before


def test_a_slot_and_a_property_get_their_values_back():
    class Slotted:
        __slots__ = ("stored",)
        shown = property(lambda self: self.stored, lambda self, new: setattr(self, "stored", new))

    owner = Slotted()
    with replaced(owner, "stored", 1):
        for name in ("stored", "shown"):
            with replaced(owner, name, 2):
                assert owner.stored == 2
            assert owner.stored == 1
    assert not hasattr(owner, "stored")


def test_attributes_that_were_changed_added_or_deleted_are_restored():
    owner = Child()
    owner.changed, owner.deleted = 1, 2
    with attributes_restored(owner):
        owner.changed = owner.added = 3
        del owner.deleted
    assert vars(owner) == {"changed": 1, "deleted": 2}
