"""The one way in which every patched library dumps. The host writes, and we step in for an object.

    host's pickler --> `watching`: notes each hook's answer --------------------> the host's bytes
                          | it fails, or meets an object from `corrections`
                          v
    host's pickler --> `rescue`: the host's answer where there is one, else ours --> payload
                          | it still fails, or the object is too deep
                          v
    our driver, with the same answers: leaves out what is optional --> payload, or the culprits

Only the first step runs for most payloads, and it loads none of the reducers.
"""
