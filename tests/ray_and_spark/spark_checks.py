"""PySpark under the patch. `.ci/extended spark` runs this; pytest alone does not collect it."""

import sys

from running import bare_python, check_restored, comparing, run_example, scenario

test_programs = comparing("spark_programs.py")


def test_every_seam_is_there_and_unpatch_restores_it(tmp_path):
    modules = ["worker_util", "ml", "mllib.common", "sql.connect.session"]
    check_restored("pyspark", [f"pyspark.{name}" for name in modules], tmp_path)


def test_the_manuals_example(tmp_path):
    run_example("pyspark", tmp_path, env={"PYSPARK_PYTHON": sys.executable})


def test_a_late_patch_and_unpatch_beside_the_users_daemon(tmp_path):
    source = """
    from pyspark.sql.functions import udf

    class Box: pass

    context = (spark := start_spark({"spark.python.daemon.module": "own_daemon"})).sparkContext
    one = context.parallelize([0], 1)
    early = one.map(lambda _: Box()).cache()
    assert early.count() == 1
    early_udf = udf(lambda n: n + 1, "long", useArrow=False)
    assert spark.range(1).select(early_udf("id")).first()[0] == 1

    sys.path.append("private")  # where no worker looks
    import shapes
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        safepickle.patch("pyspark", by_value="local")
    (warning,) = caught
    assert "after Spark had started" in str(warning.message)
    daemon, job = one.map(lambda _: (os.environ["DAEMON"], Job())).first()
    assert daemon == "own" and job.log.level == logging.ERROR
    assert early.map(lambda box: type(box) is Box).first()
    assert type(one.map(lambda _: shapes.Square()).first()) is shapes.Square
    late_udf = udf(lambda n: n + job.log.level, "long", useArrow=False)
    assert spark.range(1).select(late_udf(early_udf("id"))).first()[0] == 41
    shared = context.broadcast(job)

    safepickle.unpatch()
    assert type(shared.value) is Job
    assert "lock" in str(error_of(one.map(lambda _: job).collect))
    assert "lock" in str(error_of(one.map(lambda _: Job()).collect))
    spark.stop()
    """
    files = {
        "own_daemon.py": """
            import os
            from pyspark import daemon
            os.environ["DAEMON"] = "own"
            daemon.manager()
        """,
        "private/shapes.py": "class Square: pass",
    }
    scenario(source, tmp_path, files)


def test_bare_workers_with_encryption_and_no_daemon(tmp_path):
    source = """
    os.environ["PYTHONPATH"] = ""
    safepickle.patch("pyspark")
    settings = {"spark.io.encryption.enabled": "true", "spark.python.use.daemon": "false"}
    for _ in range(2):  # each context is sent its own copy
        with start_spark(settings) as spark:
            shared = spark.sparkContext.broadcast(Job())
            (job,) = spark.sparkContext.parallelize([0], 1).map(lambda _: shared.value).collect()
            assert type(job) is Job and job.log.level == logging.ERROR
    """
    scenario(source, tmp_path, env={"PYSPARK_PYTHON": str(bare_python(tmp_path / "bare"))})


def test_spark_connect(tmp_path):
    source = """
    from pyspark.sql.functions import udf

    safepickle.patch("pyspark")
    spark, job = start_spark(connect=True), Job()
    level = udf(lambda _: job.log.level, "int", useArrow=False)
    assert spark.range(1).select(level("id")).first()[0] == logging.ERROR
    spark.stop()
    """
    scenario(source, tmp_path)
