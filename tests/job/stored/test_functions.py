"""Functions from a notebook's cells are stored as source, with all that they use and nothing that they must not."""

import itertools
import json
import linecache
import textwrap

import pytest

from outlast import InputError
from outlast.job.stored.files import StoredFile
from outlast.job.stored.functions import function_path
from outlast.job.user_code import load_function, with_reasoning

KEY = "train.rewards.0"
CELL_NUMBERS = itertools.count()
WRAPPING = """
import functools
def doubled(inner):
    @functools.wraps(inner)
    def wrapper(*args, **kwargs):
        return 2 * inner(*args, **kwargs)
    return wrapper
"""


def run_cells(*cells):
    """Run each cell in one namespace, as IPython does: under a name whose source only `linecache` has."""
    namespace = {"__name__": "__main__"}
    for cell in map(textwrap.dedent, cells):
        name = f"<cell {next(CELL_NUMBERS)}>"
        linecache.cache[name] = (len(cell), None, cell.splitlines(keepends=True), name)
        exec(compile(cell, name, "exec"), namespace)
    return namespace


def path_of(*cells):
    return function_path(run_cells(*cells)["f"], KEY)


WORKING = {
    "modules of another cell": ["import re, numpy as np", "def f(p, row): return np.sum(len(re.findall('a', p)))"],
    "imported names": [
        "from math import sqrt as root\nfrom collections import Counter",
        "f = lambda p, row: root(Counter(p)['a'])",
    ],
    "a submodule": ["import xml.dom.minidom", "def f(p, row): return len(xml.dom.minidom.parseString('<a/>').toxml())"],
    "helpers": ["def count(p): return p.count('a')", "half = lambda n: n / 2", "def f(p, row): return half(count(p))"],
    "recursion": ["def g(p, row): return p and 1 + g(p[1:], row) or 0", "f = g"],
    "a helper under another name": [
        "def size(p): return len(p)\nlength = size",
        "def f(p, row): return length(p) + size(p)",
    ],
    "the second lambda of a line": ["f = [lambda p, row: 1, lambda p, row: 2, lambda p, row: 3][1]"],
    "a lambda in a call over lines": [
        "job = dict(a=1,\n  reward=lambda p, row: (len(p)\n    + 1), b=2)\nf = job['reward']"
    ],
    "a lambda that holds one": ["f = lambda p, row: max(p.split('n'), key=lambda part: len(part)).count('a')"],
    "defaults and annotations": ["class Row: pass", "def f(p: str, row: Row, k=3, *, m=[2]) -> Row: return k * m[0]"],
    "a local that hides a variable": ["n = 5", "def f(p, row):\n  n = 2\n  return sum(n for _ in p)"],
    "a decorator of the notebook": [WRAPPING, "@doubled\n@doubled\ndef f(p, row): return len(p)"],
    "a decorator without wraps": ["def plus(inner): return lambda *a: inner(*a) + 1", "@plus\ndef f(p, row): return 1"],
    "a library's decorator": [
        "import functools\n@functools.cache\ndef size(p): return len(p)",
        "f = lambda p, row: size(p)",
    ],
    "a closure over functions": [
        "def make():\n  import re\n  def g(p, row): return len(re.findall('n', p))\n  return g\nf = make()"
    ],
    "an older definition": ["def g(p, row): return 1\nf = g", "def g(p, row): return 2"],
    "a helper that was edited": ["def h(): return 1\ndef f(p, row): return h()", "def h(): return 2"],
    "text over lines": ['if True:\n  def f(p, row):\n    return len("""a\n  b""")'],
}


@pytest.mark.parametrize("cells", WORKING.values(), ids=WORKING)
def test_the_stored_function_gives_what_the_cells_own_does(cells):
    function = run_cells(*cells)["f"]
    loaded = load_function(function_path(function, KEY), KEY)
    assert loaded.__code__.co_filename.endswith(".py")
    assert loaded("banana", {}) == function("banana", {})


def test_a_decorated_function_still_gets_the_reasoning():
    path = path_of(WRAPPING, "@doubled\ndef f(p, row, reasoning): return len(reasoning)")
    assert with_reasoning(load_function(path, KEY))("a", {}, "why") == 6


def test_a_submodule_is_imported_where_the_function_runs():
    source = StoredFile.named_by(path_of(*WORKING["a submodule"])).cache_path.read_text()
    assert "__import__('xml.dom.minidom')" in source


def test_only_a_change_of_the_code_or_of_a_helper_gives_another_path():
    path = path_of("def h(): return 1", "def f(p, row): return h()")
    assert path.endswith(".py:f")
    assert path_of("x = 1\ndef h():\n  return 1  # one", "\n\ndef f(p, row): return h()") == path
    assert path_of("def h(): return 2", "def f(p, row): return h()") != path


REFUSED = {
    "f uses the variable LIMIT \\(int\\).*Define LIMIT inside": ["LIMIT = 3", "def f(p, row): return len(p) < LIMIT"],
    "h uses the variable seen \\(list\\)": ["seen = []\ndef h(): return seen", "def f(p, row): return len(h())"],
    "the variable k \\(int\\)": ["def make(k): return lambda p, row: k\nf = make(2)"],
    "the variable K \\(float\\)": ["K = 0.5", "def f(p, row, k=K): return k"],
    "the variable pattern \\(Pattern\\)": [
        "import re\npattern = re.compile('a')",
        "f = lambda p, r: [pattern for _ in p]",
    ],
    "the variable calls": ["calls = 0", "def f(p, row):\n  global calls\n  calls += 1"],
    "the variable Parser \\(type\\)": ["class Parser: pass", "def f(p, row): return Parser()"],
    "uses later, which is not defined": ["def f(p, row): return later(p)"],
    "cannot stand alone": ["def make():\n  n = 0\n  def g(p, row):\n    nonlocal n\n  return g\nf = make()"],
    "both named h": ["def h(): return 1\ndef f(p, row, h=h): return h()", "def h(): return 2"],
    "wrapped by a call": [WRAPPING, "@doubled\ndef g(p, row): return 1\nf = doubled(g)"],
    "functools.partial object": ["import functools\nf = functools.partial(lambda k, p, row: k, 2)"],
    "a method object": ["class Judge:\n  def score(self, p, row): return 1\nf = Judge().score"],
    "a Judge object": ["class Judge:\n  def __call__(self, p, row): return 1\nf = Judge()"],
    "is async": ["async def f(p, row): return 1"],
    "the source of f cannot be found": ["exec('def f(p, row): return 1')"],
}


@pytest.mark.parametrize(("words", "cells"), REFUSED.items(), ids=range(len(REFUSED)))
def test_a_function_that_cannot_be_repeated_elsewhere_is_refused(words, cells):
    with pytest.raises(InputError, match=f"^{KEY}: .*{words}"):
        path_of(*cells)


def test_a_function_of_a_real_module_is_named_and_may_use_the_modules_state(tmp_path, monkeypatch):
    (tmp_path / "my_graders.py").write_text("LIMIT = 3\ndef short(p, row): return len(p) < LIMIT\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert path_of("from my_graders import short as f") == f"{tmp_path}/my_graders.py:short"
    assert function_path(json.dumps, KEY) == "json:dumps"


def test_a_function_from_a_timed_cell_is_refused_with_the_magic_named():
    namespace = {"__name__": "__main__"}
    exec(compile("def f(p, row): return 1", "<timed exec>", "exec"), namespace)
    with pytest.raises(InputError, match="f was defined under %%time"):
        function_path(namespace["f"], KEY)


def test_the_open_that_ipython_puts_in_a_notebook_is_the_builtin(tmp_path):
    from IPython.core.interactiveshell import _modified_open

    (tmp_path / "words.txt").write_text("four")
    namespace = run_cells("def f(p, row): return len(open(p).read())")
    namespace["open"] = _modified_open
    stored = load_function(function_path(namespace["f"], KEY), KEY)
    assert stored(str(tmp_path / "words.txt"), {}) == 4
