"""Ordinary Spark programs. `spark_checks.py` runs them with the patch and without."""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import logging
import operator
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pandas as pd
from programs import corrected, error_of, patch_if_asked, printed, run_all, same
from pyspark import AccumulatorParam, StorageLevel, cloudpickle
from pyspark.sql import Row
from pyspark.sql import functions as F
from starting import start_spark

Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED BLUE")


@dataclasses.dataclass(frozen=True)
class Box:
    value: object


class Job:
    def __init__(self):
        self.log, self.lock = logging.Logger("job", logging.ERROR), threading.Lock()

    def level(self, _=None):
        with self.lock:
            return self.log.level


class Lists(AccumulatorParam):
    def zero(self, value):
        return []

    def addInPlace(self, first, second):
        return first + second


def numbers(spark, count=1, parts=1):
    return spark.sparkContext.parallelize(range(count), parts)


@same
def values_come_home(spark):
    values = [Point(1, 2), Colour.RED, Box([1]), Row(a=1), Row("a"), {1}, 2**70, np.float32(1)]
    back = spark.sparkContext.parallelize(values, 2).map(lambda value: value).collect()
    return back, [type(a) is type(b) for a, b in zip(values, back, strict=True)]


@same
def shuffles_by_keys_of_the_script(spark):
    pairs = numbers(spark, 20, 2).map(lambda n: (Point(n % 2, Box(n % 2)), n)).cache()
    groups = pairs.groupByKey().mapValues(sorted)
    joined = pairs.reduceByKey(operator.add).join(groups).sortBy(lambda pair: pair[0].x)
    return joined.collect(), pairs.keys().distinct().count(), pairs.zipWithIndex().first()


@same
def persists_and_saves(spark):
    boxes = numbers(spark, 4, 2).map(Box).persist(StorageLevel.DISK_ONLY)
    with tempfile.TemporaryDirectory() as folder:
        boxes.saveAsPickleFile(f"{folder}/boxes")
        saved = spark.sparkContext.pickleFile(f"{folder}/boxes")
        return sorted(saved.map(lambda box: (box.value, type(box) is Box)).collect())


@same
def accumulators(spark):
    total, seen = spark.sparkContext.accumulator(0), spark.sparkContext.accumulator([], Lists())
    numbers(spark, 4, 2).foreach(lambda n: (total.add(n), seen.add([Box(n)])))
    noting = F.udf(lambda n: seen.add([Box(n + 10)]), "int", useArrow=False)
    spark.range(1).select(noting("id")).collect()
    return total.value, sorted(box.value for box in seen.value if type(box) is Box)


@same
def broadcasts(spark):
    table = spark.sparkContext.broadcast({"a": np.arange(3)})
    found = numbers(spark, 2, 2).map(lambda n: int(table.value["a"][n])).collect()
    large = os.urandom(3_000_000)  # Spark broadcasts a command of this size
    own = table.value
    table.destroy()
    return found, own, numbers(spark).map(lambda _: len(large)).collect()


class Tally:
    count = 0


class Fed:
    def take(self):
        return next(FEED)


def scaled(n):
    return n * SCALE


FEED, SCALE = (n for n in range(9)), 1


@same
def the_driver_reads_a_broadcast_of_its_own_code(spark):
    global SCALE
    shared = spark.sparkContext.broadcast((Tally(), scaled, Fed()))
    Tally.count, SCALE = 5, 10
    tally, function, fed = shared.value
    return Tally.count, type(tally) is Tally, function is scaled, function(2), fed.take()


@corrected([(True, 4)])
def a_worker_reads_a_broadcast_of_the_scripts_code(spark):
    global SCALE
    SCALE = 2
    shared = spark.sparkContext.broadcast((Box(2), scaled))

    def use(_):
        box, function = shared.value
        return type(box) is Box, function(box.value)

    return numbers(spark).map(use).collect()


@same
def a_task_hands_a_function_to_a_python_of_its_own(spark):
    def hand_over(n):
        source = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
        payload = cloudpickle.dumps(lambda: Box(n).value + 1)
        return subprocess.check_output([sys.executable, "-c", source], input=payload)

    return numbers(spark).map(hand_over).collect()


@same
def rows_reach_the_jvm(spark):
    row = Row(
        day=datetime.date(2030, 1, 1),
        time=datetime.datetime(2030, 1, 1),
        price=decimal.Decimal(1),
        raw=bytearray(b"x"),
        counts=array.array("i", [1]),
        point=Point(1, 2),
        names={"a": Row(n=1)},
    )
    direct = spark.createDataFrame([row]).collect()
    return direct, spark.createDataFrame(numbers(spark).map(lambda _: row)).collect()


@same
def pairs_are_saved_by_the_jvm(spark):
    with tempfile.TemporaryDirectory() as folder:
        numbers(spark, 2).map(lambda n: (n, {"a": 1.5})).saveAsSequenceFile(f"{folder}/pairs")
        return spark.sparkContext.sequenceFile(f"{folder}/pairs").collect()


@same
def the_jvm_never_meets_our_functions(spark):
    """Our reducer for this type names one. The JVM says which name it did not know."""
    from pyspark.ml import common

    text = np.str_("a")
    column = F.udf(lambda _: text, "int", useArrow=False)("id")  # a string's UDF would convert it
    rdd = numbers(spark).map(lambda _: text)
    attempts = [
        spark.range(1).select(column).collect,
        lambda: rdd._to_java_object_rdd().count(),
        lambda: common._py2java(spark.sparkContext, (text,)),
    ]
    return [re.search(r"ClassDict \(for (.*?)\)", str(error_of(call)))[1] for call in attempts]


@same
def functions_of_every_kind(spark):
    @F.udtf(returnType="n: int")
    class Twice:
        def eval(self, n):
            yield from [Point(n, 0)[:1]] * 2

    frame = spark.range(3)
    point = F.udf(lambda n: Point(n, 1), "x int, y int", useArrow=False)
    negated = F.udf(lambda p: -p.x, "int", useArrow=True)
    grouped = frame.groupby(frame.id % 2).applyInPandas(
        lambda rows: rows.max().to_frame().T, "id long"
    )
    return (
        frame.select(point("id").alias("p")).select(negated("p").alias("n")).collect(),
        Twice(F.lit(1)).collect(),
        sorted(grouped.collect()),
    )


@same
def a_python_data_source(spark):
    from pyspark.sql.datasource import DataSource, DataSourceReader

    class Reader(DataSourceReader):
        def read(self, partition):
            yield Point(1, 2)

    class Points(DataSource):
        def schema(self):
            return "x int, y int"

        def reader(self, schema):
            return Reader()

    spark.dataSource.register(Points)
    return spark.read.format("Points").load().collect()


@same
def machine_learning(spark):
    from pyspark.ml.linalg import Vectors
    from pyspark.ml.regression import LinearRegression
    from pyspark.mllib.stat import Statistics

    frame = spark.createDataFrame(
        [(2.0 * n, Vectors.dense(n)) for n in range(4)], ["label", "features"]
    )
    model = LinearRegression().fit(frame)
    summary = Statistics.colStats(numbers(spark, 3).map(lambda n: np.array([n, 1.0])))
    return round(model.predict(Vectors.dense(5)), 6), summary.mean().tolist()


@same
def what_belongs_to_the_driver_is_refused(spark):
    context, rdd, frame = spark.sparkContext, numbers(spark), spark.range(1)
    errors = [
        error_of(lambda held=held: rdd.map(lambda _: held).collect())
        for held in (context, spark, rdd, frame, F.col("id"))
    ]
    errors.append(error_of(lambda: context.broadcast(context)))
    texts = [str(errors[index]) for index in (0, 1, 2, 5)]
    return [isinstance(e, pickle.PicklingError) for e in errors], ["SPARK-5063" in t for t in texts]


@same
def an_error_in_a_task(spark):
    error = error_of(numbers(spark).map(lambda n: 1 / n).collect)
    return type(error).__name__, "ZeroDivisionError" in str(error)


@same
def a_module_on_sparks_own_list_goes_by_value(spark):
    module = sys.modules["only_in_the_driver"] = type(sys)("only_in_the_driver")
    exec("def twice(n): return 2 * n", vars(module))
    cloudpickle.register_pickle_by_value(module)
    try:
        return numbers(spark, 3).map(module.twice).collect()
    finally:
        cloudpickle.unregister_pickle_by_value(module)


@corrected([logging.ERROR] * 7)
def locks_and_loggers_travel(spark):
    context, job = spark.sparkContext, Job()
    shared, seen = context.broadcast(job), context.accumulator([], Lists())
    numbers(spark).foreach(lambda _: seen.add([Job()]))
    level = F.udf(lambda _: job.level(), "int", useArrow=False)
    return [
        *numbers(spark).map(job.level).collect(),
        *context.parallelize([job]).map(Job.level).collect(),
        numbers(spark).map(lambda _: (0, Job())).partitionBy(2).values().first().level(),
        *numbers(spark).map(lambda _: type(shared.value) is Job and shared.value.level()).collect(),
        shared.value.level(),
        seen.value[0].level(),
        spark.range(1).select(level("id")).first()[0],
    ]


@corrected([True] * 3)
def refusals_have_the_path(spark):
    feed = {"feed": (n for n in ())}
    attempts = [
        numbers(spark).map(lambda _: feed).collect,
        numbers(spark).map(lambda _: {"feed": (n for n in ())}).collect,
        lambda: spark.sparkContext.broadcast(feed),
    ]
    return ["['feed']" in printed(error_of(attempt)) for attempt in attempts]


@corrected(([["reduced"]], True))
def our_registered_reducers_reach_workers(spark):
    import safepickle

    class Stream:
        def __init__(self):
            self.lines = (n for n in ())

    def make():
        return numbers(spark).map(lambda _: Stream()).collect()

    safepickle.register(Stream, lambda stream: (list, (["reduced"],)))
    try:
        reduced = make()
    finally:
        safepickle.unregister(Stream)
    return reduced, ".lines" in printed(error_of(make))


@corrected(True)
def workers_use_their_own_safepickle_or_else_the_drivers(spark):
    file = numbers(spark).map(lambda _: sys.modules["safepickle"].__file__).first()
    return ("/safepickle-" in file) == ("WORKERS_ARE_BARE" in os.environ)


@corrected(True)
def a_pandas_udf_with_a_fitted_model(spark):
    from sklearn.linear_model import LinearRegression

    inputs = np.random.default_rng(0).normal(size=(400, 3))
    model = LinearRegression().fit(inputs, inputs @ [1, 2, 3])
    model.job = Job()

    def predict(ids: pd.Series) -> pd.Series:
        return pd.Series(model.predict(inputs[ids]) + model.job.level())

    frame = spark.range(400, numPartitions=4).withColumn("y", F.pandas_udf(predict, "double")("id"))
    found = frame.toPandas().sort_values("id")["y"]
    return np.allclose(found, predict(pd.Series(range(400))), rtol=1e-12)


if __name__ == "__main__":
    patch_if_asked("pyspark")
    with start_spark() as session:
        run_all(session)
