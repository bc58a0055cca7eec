import cases
import pytest

OTHER_WAYS = ["protocol-2", "dill", "walker"]


def trials():
    """Every case by default, and the language's cases in one further way each, in turn."""
    for number, case in enumerate(cases.CASES):
        others = [] if case.get("needs") else [OTHER_WAYS[number % 3]]
        for way in ["default", *others]:
            yield pytest.param(case, way, id=f"{case['name']}-{way}")


@pytest.mark.parametrize(("case", "way"), list(trials()))
def test_case(case, way, tmp_path):
    cases.prepare(case, tmp_path)
    cases.dump(case, way, tmp_path)
    if case.get("expect") != "refuse":
        cases.load_and_check(way, tmp_path)
