"""Keeping a pool's workers in step with the script, and with the user's own modules.

An *owner* is something that holds names: the script, a module, a class or a function. It is one
object in the parent and one in each worker, and a payload refers to it by its key. A *slot* is one
name of one owner. Whatever a slot holds that is no owner is data, and is copied.

At each call the parent takes a *look* at the slots that the task can reach. Slots that share an
object are a *unit*. A unit in which anything has changed is pickled whole, as a new *edition*.
The task's *plan* says which edition each slot has, and any worker makes that true before it runs
the task. A slot with no edition is as the worker got it with its owner.

parent:  owners -> looks -> publisher -> plan
worker:                                  plan -> subscriber -> worker_slots
"""
