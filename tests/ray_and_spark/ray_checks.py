"""Ray under the patch. `.ci/extended ray` runs this; pytest alone does not collect it."""

import subprocess
import sys

from running import HERE, check_restored, comparing, run_example, scenario

test_programs = comparing("ray_programs.py")


def test_it_refuses_to_start_beside_another_network():
    """The other network is a cable with both ends in a namespace of this test's own."""
    plug = 'ip link add near type veth peer name far && ip link set near up && exec "$@"'
    guard = [sys.executable, "-c", "import starting; starting.require_loopback()"]
    command = [HERE / "isolated", "sh", "-c", plug, "sh", *guard]
    done = subprocess.run(command, cwd=HERE, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "run this through" in done.stderr


def test_every_seam_is_there_and_unpatch_restores_it(tmp_path):
    check_restored("ray", ["ray"], tmp_path)


def test_the_manuals_example(tmp_path):
    run_example("ray", tmp_path)


def test_a_late_patch_and_unpatch(tmp_path):
    source = """
    import ray

    class Box: pass

    @ray.remote
    class Early:
        def echo(self, box):
            return isinstance(box, Box), box

    start_ray()
    early = Early.remote()
    assert ray.get(early.echo.remote(Box()))[0]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        safepickle.patch("ray")
        safepickle.patch("ray")
    (warning,) = caught
    assert "after ray.init()" in str(warning.message) and warning.filename == __file__
    assert ray.get(ray.remote(lambda: Job()).remote()).log.level == logging.ERROR
    is_box, box = ray.get(early.echo.remote(Box()))  # one class, whichever pickler sends it
    assert is_box and type(box) is Box
    kept = ray.put(Job())

    safepickle.unpatch("ray")
    assert "lock" in str(error_of(lambda: ray.put(Job())))
    assert type(ray.get(kept)) is Job
    assert type(ray.get(ray.remote(lambda box: box).remote(Box()))) is Box
    fresh = ray.remote(runtime_env={"env_vars": {"NEW": "1"}})(lambda: "safepickle" in sys.modules)
    assert not ray.get(fresh.remote())
    """
    scenario(source, tmp_path)


def test_another_job_that_uses_our_actor_stays_unpatched(tmp_path):
    source = """
    import subprocess, ray

    @ray.remote
    class Service:
        def add(self, n):
            return n + 1

    safepickle.patch("ray")
    address = start_ray(namespace="shared").address_info["gcs_address"]
    service = Service.options(name="service").remote()
    assert ray.get(service.add.remote(1)) == 2
    subprocess.run([sys.executable, "other_job.py", address], check=True)

    task = ray.remote(lambda event: event.set()).remote(threading.Event())
    assert "is a copy" in str(error_of(lambda: ray.get(task)))
    """
    other_job = """
    import sys, threading, ray

    def is_patched():
        assert ray.get(ray.get_actor("service").add.remote(2)) == 3
        try:
            return bool(ray.cloudpickle.dumps(threading.Lock()))
        except TypeError:
            return False

    ray.init(sys.argv[1], namespace="shared", _node_ip_address="127.0.0.1")
    assert not is_patched() and not ray.get(ray.remote(is_patched).remote())
    """
    scenario(source, tmp_path, {"other_job.py": other_job})


def test_hooks_modules_and_what_cannot_travel(tmp_path):
    source = """
    import numpy as np, ray

    def call(function, *arguments, **options):
        return ray.get(ray.remote(function).options(**options).remote(*arguments), timeout=100)

    def hook():
        os.environ["HOOKED"] = "yes"

    sys.path.append("private")  # where no worker looks
    import shapes, unsent
    safepickle.patch("ray", by_value=[shapes])
    safepickle.register(range, unsent.reduce_range)
    start_ray(runtime_env={"worker_process_setup_hook": hook})
    hooked, job = call(lambda: (os.environ["HOOKED"], Job()))
    assert hooked == "yes" and job.log.level == logging.ERROR
    assert type(call(lambda square: square.grown(), shapes.Square())) is shapes.Square

    # The worker cannot load that reducer, which concerns only the values that need it.
    class Box: pass
    array, (inner,), box = call(lambda: (np.arange(99_999), [ray.put(7)], Box()))
    assert (array[-1], ray.get(inner), type(box)) == (99_998, 7, Box)
    assert not array.flags.writeable
    assert "could not be sent" in str(error_of(lambda: call(lambda: (range(3), Job()))))
    safepickle.unregister(range)

    with safepickle.patch("ray", by_value="local"):
        assert call(lambda: unsent.reduce_range(range(2))) == (list, ([0, 1],))
    assert b"reduce_range" in (sent := ray.cloudpickle.dumps(unsent.reduce_range))
    assert b"unsent.py" not in sent  # by name again

    other = {"env_vars": {"PYTHONPATH": os.path.abspath("other")}}
    error = error_of(lambda: call(lambda: 1, runtime_env=other))
    assert "Install the driver's release of safepickle" in str(error), error

    ray.shutdown()
    # Ray runs a hook before it gives the worker the driver's path.
    os.environ["PYTHONPATH"] = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
    start_ray(runtime_env={"worker_process_setup_hook": "hooks.hook"})
    assert call(lambda: (os.environ["HOOKED"], Job()))[0] == "by name"
    """
    files = {
        "private/shapes.py": "class Square:\n    def grown(self): return Square()",
        "private/unsent.py": "def reduce_range(span): return list, (list(span),)",
        "other/safepickle/__init__.py": "",
        "hooks.py": "import os\ndef hook(): os.environ['HOOKED'] = 'by name'",
    }
    scenario(source, tmp_path, files)
