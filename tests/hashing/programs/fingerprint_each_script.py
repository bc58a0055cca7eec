"""Fingerprints the `obj` of each */main.py. A fork for each script spares it the imports."""

import importlib
import os
import pathlib
import sys
import traceback
import types

from safepickle import fingerprint

for library in sys.argv[1:]:
    importlib.import_module(library)
fingerprint([lambda: 0, object(), pathlib.Path()])
runner = sys.modules["__main__"]
for script in sorted(pathlib.Path.cwd().glob("*/main.py")):
    if os.fork() == 0:
        try:
            os.chdir(script.parent)
            sys.path[0] = str(script.parent)
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            exec(compile(script.read_text(), str(script), "exec"), vars(main))
            result = fingerprint(main.obj)
        except BaseException:
            result = traceback.format_exc()
        script.with_name("result").write_text(result)
        os._exit(0)
    os.wait()
