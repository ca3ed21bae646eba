"""State through its JSON and back, with no run around it."""

import dataclasses
import enum
import itertools
import json
import sys
import threading
import time
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from functools import partial
from types import MappingProxyType, ModuleType

import numpy as np
import pytest
import torch

from outlast import InputError, PerRank
from outlast.checkpoint.classes import find_class
from outlast.checkpoint.restore import TreeDecoder
from outlast.checkpoint.trees import TreeEncoder

Pair = namedtuple("Pair", "left right")
Span = namedtuple("AnotherName", "length")
Phase, Mode = enum.IntEnum("Phase", "WARM MAIN"), enum.StrEnum("Mode", "FAST SLOW")
Split, Parts = enum.Enum("Split", {"TRAIN": (0, "a"), "TEST": (1, "b")}), enum.Flag("Parts", "HEAD BODY")


@dataclasses.dataclass(slots=True)
class Best:
    loss: float
    where: object = None


@dataclasses.dataclass
class Meter:
    name: str

    def __post_init__(self):
        self.total = 0


class Log:
    @dataclasses.dataclass(frozen=True)
    class Entry:
        step: int


class Window(list):
    def __init__(self, size, items):
        super().__init__(items)
        self.size = size


class Settings(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Guarded(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.lock = threading.Lock()


class Name(str):
    pass


class Saved:
    def __init__(self, state):
        self.encoder = TreeEncoder(0)
        self.tree = json.loads(json.dumps(self.encoder.encode(state), allow_nan=False))

    def load(self, like=None, has_types=True):
        def fill(node):
            ((_, data),) = self.encoder.arrays[node["array"]].pieces
            return lambda offsets, target: target.copy_(data if torch.is_tensor(data) else torch.tensor(data))

        ranks = [{"own": self.encoder.per_rank, "has_types": has_types}]
        return TreeDecoder(fill, ranks, 0, has_fresh_state=like is not None).decode(self.tree, like)


def typed(value):
    """Equal only for values that are equal, and of the same classes throughout."""
    inside = value.items() if hasattr(value, "items") else value if isinstance(value, list | tuple | deque) else ()
    return type(value), ascii(value), [typed(item) for item in inside]


def containers(n):
    return {
        "defaults": [defaultdict(int, a=n), defaultdict(None, a=n), defaultdict(Counter, a=Counter(b=n))],
        "counter": Counter({("a", "b"): n, np.int64(n): 1}),
        "ordered": OrderedDict(b=n, a=0),
        "others": [UserDict(a=n), ChainMap({"a": n}, {"a": 9}), MappingProxyType({"a": n}), Settings(a=n)],
        "sequences": [deque([n], maxlen=n + 1), {n}, frozenset({(n, n)}), Window(n, [n]), torch.Size([n, 2])],
        "struct": time.gmtime(n),
        "enums": [Phase(n + 1), list(Mode)[n], list(Split)[n], Parts(3 * n), {Phase.MAIN: n}],
        "keys": [{Pair(n, 0): 1}, {Pair(n, 0)}],
        "scalars": [np.float64(n), np.float16(n), np.bool_(n), np.uint8(n), Name(n), -0.0, float("-inf"), 2**200 * n],
        "text": {"\ud800" * n: "\ud83d" + "\ude00" * n},
        "masked": np.ma.MaskedArray([1.0, 2.0], [n, 0]),
    }


@pytest.mark.parametrize("like", [None, {}, containers(0)], ids=["bare", "empty", "fresh"])
def test_containers_enums_and_scalars_come_back_with_their_types(like):
    saved = Saved(containers(1))
    loaded = saved.load(like)
    assert typed(loaded) == typed(containers(1)) and not saved.encoder.warnings
    assert loaded["sequences"][3].size == loaded["others"][3].a == 1


def test_records_come_back_where_the_fresh_state_has_none_and_a_bare_load_gives_dicts():
    meter = Meter("loss")
    meter.total = 5
    state = {"best": Best(0.5, Pair(1, Log.Entry(2))), "history": [Log.Entry(1), Span(2)], "open": None, "meter": meter}
    loaded = Saved(state).load({"best": None, "history": [], "open": Best(1), "meter": Meter("")})
    assert typed(loaded) == typed(state) and loaded["meter"].total == 5
    assert Saved(state).load()["best"] == {"loss": 0.5, "where": {"left": 1, "right": {"step": 2}}}


def test_a_class_from_inside_a_function_is_warned_of_and_comes_from_the_fresh_state():
    @dataclasses.dataclass
    class Local:
        step: int

    def fresh():
        return {"best": Local(0), "by_name": defaultdict(lambda: Local(0))}

    state = fresh()
    state["best"].step = 1
    state["by_name"]["a"].step = 2
    saved = Saved(state)
    assert saved.encoder.warnings[0].startswith(
        "The class Local (define it at the top of a module) of the checkpoint's"
    )
    loaded = saved.load(fresh())
    assert (loaded["best"], loaded["by_name"]) == (Local(1), {"a": Local(2)})
    with pytest.warns(UserWarning, match=r"best was a .*Local, and comes back as plain values"):
        assert Saved({"best": Local(1)}).load({"best": None}) == {"best": {"step": 1}}


def test_looking_for_a_class_runs_no_code_of_its_module(monkeypatch):
    class LazyModule(ModuleType):
        def __getattribute__(self, name):
            raise AssertionError(f"the module was asked for {name}")

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lazy", LazyModule("lazy"))
        assert find_class("lazy:Anything") is None


@pytest.mark.parametrize("factory", [lambda: [0, 1.5], lambda: defaultdict(int), partial(deque, maxlen=2)])
def test_a_constant_factory_comes_back_even_after_a_second_save(factory):
    loaded = Saved(Saved(defaultdict(factory)).load()).load()
    assert typed(loaded["new"]) == typed(factory()) and loaded["new"] is not loaded["other"]


def test_what_cannot_be_saved_of_a_container_is_warned_of_and_comes_from_the_fresh_state():
    def fresh():
        ids = itertools.count()
        return {"ids": defaultdict(lambda: defaultdict(lambda: next(ids))), "guarded": Guarded()}

    state, like = fresh(), fresh()
    state["guarded"]["a"] = state["ids"]["words"]["the"]
    saved = Saved(state)
    assert state["ids"]["words"]["of"] == 1, "the save called the factory"
    assert [warning.partition(" cannot")[0] for warning in saved.encoder.warnings] == [
        "The default_factory of the checkpoint's ids.words",
        "The default_factory of the checkpoint's ids",
        "The attribute lock of the checkpoint's guarded",
    ]
    loaded = saved.load(like)
    assert [loaded["ids"]["words"][word] for word in ("the", "a", "of")] == [0, 0, 1]
    assert loaded["guarded"] == {"a": 0} and loaded["guarded"].lock is like["guarded"].lock


@pytest.mark.parametrize("name", ["this:Zen", "subprocess:Popen", "threading:Thread"])
def test_a_checkpoint_cannot_have_a_module_imported_or_another_kind_of_class_made(name):
    saved = Saved({"x": Counter(a=1)})
    saved.tree["dict"][0][1]["type"] = name
    with pytest.warns(UserWarning, match="x was a .* comes back as plain values"):
        assert typed(saved.load({"x": None})) == typed({"x": {"a": 1}})
    assert "this" not in sys.modules


def test_a_checkpoint_that_names_no_types_takes_them_from_the_fresh_state():
    plain = {"seen": {"a": {"b": 1}}, "count": {"a": 2}, "phase": 2, "best": {"loss": 1, "where": 2}}
    like = {"seen": defaultdict(Counter), "count": Counter(z=1), "phase": Phase.WARM, "best": Best(0)}
    expected = {"seen": defaultdict(Counter, a=Counter(b=1)), "count": Counter(a=2), "phase": Phase.MAIN}
    assert typed(Saved(plain).load(like, has_types=False)) == typed(expected | {"best": Best(1, 2)})


def test_values_under_names_that_read_alike_stay_apart():
    z = torch.complex(torch.ones(2), torch.ones(2))
    own = {1: PerRank(1), "1": PerRank(2), "a.b": PerRank(PerRank(3)), "a": {"b": PerRank(4)}}
    state = {"own": own, "z": [z, z.conj()], 1: z + 1, "1": z + 2, "__metadata__": z + 3}
    saved = Saved(state)
    torch.testing.assert_close(saved.load() | {"own": 0}, state | {"own": 0})
    assert saved.load()["own"] == own and "__metadata__" not in saved.encoder.arrays


def test_one_value_in_two_places_of_the_fresh_state_does_not_merge_two_saved_ones():
    trained, fresh, record = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), Best(9)
    best = {name: weight + 1 for name, weight in trained.state_dict().items()}
    saved = Saved({"best": best, "model": trained, "records": [Best(1), Best(2)]})
    loaded = saved.load({"best": fresh.state_dict(), "model": fresh, "records": [record, record]})
    torch.testing.assert_close([loaded["best"], fresh.state_dict()], [best, trained.state_dict()], rtol=0, atol=0)
    assert loaded["records"] == [Best(1), Best(2)]


def test_arrays_keep_their_dtype_and_their_gradients():
    state = {"sum": torch.tensor(0.5), "mean": np.array([0.1]), "added": [torch.nn.Parameter(torch.ones(1))]}
    loaded = Saved(state).load({"sum": torch.tensor(0), "mean": np.zeros(1, np.float32), "added": []})
    assert typed(loaded) == typed(state)
    assert not Saved(state).load()["added"][0].requires_grad


def test_a_scheduler_keeps_its_milestones_as_a_counter():
    def scheduler(milestones):
        return torch.optim.lr_scheduler.MultiStepLR(torch.optim.SGD([torch.zeros(1)]), milestones)

    assert list(Saved(scheduler([3, 3])).load(scheduler([])).milestones.elements()) == [3, 3]


def test_a_container_inside_itself_is_refused_with_its_place():
    state = {"loop": []}
    state["loop"].append(state)
    with pytest.raises(InputError, match=r"loop\.0 is a container inside itself"):
        Saved(state)
