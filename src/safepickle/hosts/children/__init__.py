"""The processes that multiprocessing and multiprocess start, and the script's globals there.

    parent                                              child
    `starting` notes what each child will have   --->   `starting` patches it, and watches its
    `pipes` lets the host write a message               initializer
    `needs` finds the globals that its code reads
    `sending` puts an offer of them before it    --->   `receiving` binds what it must

A task that the host can send gets only the globals that the child lacks. Any other gets all that
it reaches as the parent has them, for as long as it runs.
"""

from safepickle.hosts.children.starting import SEAMS as SEAMS
