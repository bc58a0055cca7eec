import collections
import functools
import html.parser
import json
import socket

import pytest
from support import run_script, write_files

import safepickle
from safepickle import explain


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def step(self):
        return lambda: self


def blob(size, fill=b"x"):
    return fill * size


def paths(report):
    return [part.path for part in report.largest]


def test_a_lambda_that_captured_self():
    rows = [{"id": number, "text": f"row {number}"} for number in range(20_000)]
    task = Holder(name="job", cache={"rows": rows, "index": blob(50_000)}).step()
    report = explain(task)
    assert paths(report) == [f"task.<closure>.self.cache['{key}']" for key in ("rows", "index")]
    assert report.size == len(safepickle.dumps(task))
    assert report.largest[0].size == pytest.approx(len(safepickle.dumps(rows)), rel=0.02)
    assert 50_000 <= report.largest[1].size < 50_020
    assert report.problems == []
    assert "self.cache['rows']" in str(report) and "█" in str(report)


@pytest.mark.parametrize(
    ("obj", "expected"),
    [
        ([*range(70_000), blob(2_000_000), *range(9)], "obj[70000]"),
        ({**dict.fromkeys(range(9_000)), "big": blob(900_000)}, "obj['big']"),
        (collections.OrderedDict(a=1, big=blob(9_000)), "obj['big']"),
        (functools.partial(print, end=blob(9_000)), "obj.keywords['end']"),
        (Holder(parts=[blob(9_000, bytes([n])) for n in range(5)]), "obj.parts"),
        (Holder(table={n: blob(9_000, bytes([n])) for n in range(40)}), "obj.table"),
        (KeyError(blob(9_000)), "obj.args[0]"),
        (3, "obj"),
    ],
    ids=range(8),
)
def test_the_part_that_matters(obj, expected):
    assert paths(explain(obj))[0] == expected


def test_an_array_and_a_frame_are_parts():
    np, pd = pytest.importorskip("numpy"), pytest.importorskip("pandas")
    model = Holder(weights=np.ones(200_000), frame=pd.DataFrame({"a": np.ones(100_000)}))
    report = explain(model)
    assert paths(report) == ["model.weights", "model.frame"]
    assert {"numpy", "pandas"} <= {name.partition(".")[0] for name in report.modules}


class Forgetful(Holder):
    def __getstate__(self):
        return {"kept": self.kept}


def test_what_is_not_dumped_takes_no_space():
    obj = Forgetful(kept=blob(50_000), dropped=blob(900_000))
    assert paths(explain(obj)) == ["obj.kept"]


def test_shared_parts_count_once_and_cycles_end():
    root = Holder(first=Holder(), data=blob(100_000))
    root.first.parent, root.again = root, root.data
    assert paths(explain(root)) == ["root.data"]


def test_every_problem_is_listed_and_the_rest_is_measured():
    class Broken:
        def __reduce__(self):
            raise KeyError("no state")

    with socket.socket() as link:
        job = Holder(
            link=link,
            data=blob(90_000),
            broken=Broken(),
            feeds=[iter(x for x in "a") for _ in range(99)],
        )
        report = explain(job)
    assert len(report.problems) == 101
    assert report.problems[0][:2] == ("job.link", "socket.socket")
    assert "KeyError" in report.problems[1].reason
    assert paths(report)[0] == "job.data"
    assert "101 problems" in str(report) and len(str(report).splitlines()) <= 24


@pytest.mark.parametrize("hook", ["__getattribute__", "__repr__", "__len__", "__eq__", "__bool__"])
def test_hostile_objects_raise_nothing(hook):
    def fail(*_):
        raise RuntimeError("no")

    obj = type("Hostile", (Holder,), {hook: fail, "__hash__": lambda _: 0})
    hostile = object.__new__(obj)
    for report in explain(hostile), explain({hostile: [hostile, blob(9_000)]}):
        assert bool(report.problems) == (hook == "__getattribute__")
        assert str(report) and report._repr_html_()


def test_deep_and_wide_graphs_fit_a_screen():
    deep = functools.reduce(lambda inner, _: Holder(next=inner), range(3_000), blob(9_000))
    wide = Holder(**{f"part{n}": Holder(a=blob(900 + n), b=blob(800 + n)) for n in range(30)})
    for obj in deep, wide:
        report = explain(obj)
        lines = str(report).splitlines()
        assert not report.problems and len(lines) <= 24 and max(map(len, lines)) <= 100
        assert report._repr_html_()


def test_what_goes_by_value_and_what_the_loader_needs(tmp_path):
    write_files(tmp_path, {"tools.py": "def clean(): pass", "limits.py": "", "late.py": ""})
    script = """
        import json, limits, safepickle
        from tools import clean
        class Step:
            def run(self):
                import late
                return clean(), limits
        for options in {}, {"by_value": "local"}:
            report = safepickle.explain(Step(), **options)
            modules = [name for name in report.modules if "safepickle" not in name]
            print(json.dumps([report.by_value, modules]))
    """
    plain, local = map(json.loads, run_script(script, tmp_path).splitlines())
    assert plain == [["__main__.Step", "__main__.Step.run"], ["late", "limits", "tools"]]
    assert {"tools.clean", "limits", "late"} <= set(local[0])
    assert not {"tools", "limits", "late"} & set(local[1])


def test_users_names_stay_text():
    hostile = "<img src=x>\x1b[2J\n"
    kind = type(hostile, (Holder,), {"__module__": "__main__"})
    obj = kind(**{hostile: {hostile: blob(9_000), hostile * 2: (x for x in "a")}})
    report = explain(obj)
    assert "\x1b" not in str(report) and "<img src=x>" in str(report)
    tags, texts = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(report._repr_html_())
    assert "img" not in tags and "<img src=x>" in "".join(texts)


def test_it_prints_on_an_ascii_terminal(tmp_path):
    script = "import safepickle; print(safepickle.explain({'é': bytes(999)}))"
    assert "####" in run_script(script, tmp_path, env={"PYTHONIOENCODING": "ascii"})
