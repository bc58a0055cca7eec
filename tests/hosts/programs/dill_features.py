"""Uses, under the patch, the features of dill that programs rely on."""

import sqlite3
import subprocess
import sys
import threading

import dill

import safepickle.auto  # noqa: F401

COUNT, DATABASE = 0, sqlite3.connect(":memory:")


def count():
    global COUNT
    COUNT += 1
    return DATABASE


class Point:
    pass


assert dill.copy(count)() is DATABASE and COUNT == 1
assert dill.copy([globals()])[0] is globals()
assert len(dill.dumps(Point, byref=True)) < 40
assert dill.copy(lambda: COUNT, recurse=True).__globals__ is not globals()
assert dill.copy(threading.Thread(name="idle")).name == "idle"


@dill.register(Point)
def save_point(pickler, point):
    pickler.save_reduce(str, ("registered",), obj=point)


assert dill.copy([Point()]) == ["registered"]

with open("notes.txt", "w") as file:
    file.write("kept")
with open("notes.txt") as file:
    payload = dill.dumps(file, fmode=dill.FILE_FMODE)
assert b"_create_filehandle" in payload


def elsewhere(code):
    subprocess.run([sys.executable, "-c", "import dill; " + code], check=True)


SCALE = 3
with open("function.pkl", "wb") as file:
    dill.dump(lambda n: n * SCALE, file, recurse=True)
elsewhere("assert dill.load(open('function.pkl', 'rb'))(2) == 6 and 'SCALE' not in globals()")
