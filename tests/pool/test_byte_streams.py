"""The pool's protocol over sockets where bytes arrive late and in pieces, as TCP's may."""

import contextlib
import os
import random
import socket
import threading
import time

import pytest
from pool.chores import wait_for

from safepickle import Pool, WorkerDiedError
from safepickle.pool.transport import descriptors
from safepickle.pool.transport.channel import Channel
from safepickle.pool.transport.sockets import Tickets, WorkerSockets

CONTEXT = "fork" if hasattr(os, "fork") else None  # TCP cannot bring a clean worker its files


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        return server.accept()[0], client


def relay(source, target):
    dice = random.Random(1)
    with contextlib.suppress(OSError):
        while data := source.recv(dice.choice([3, 50, 5000])):
            time.sleep(dice.choice([0, 0, 0, 0.001, 0.02]))
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


@pytest.fixture
def slow_sockets(monkeypatch):
    with contextlib.ExitStack() as stack:

        def slow_pair():
            (one, left), (right, other) = tcp_pair(), tcp_pair()
            for ends in ((left, right), (right, left)):
                stack.enter_context(descriptors.private(ends[0]))
                threading.Thread(target=relay, args=ends, daemon=True).start()
            return one, other

        monkeypatch.setattr(socket, "socketpair", slow_pair)
        yield


def sometimes_slow(number):
    if number % 200 == 199:
        time.sleep(0.03)  # long enough for the parent to withdraw the tasks behind it
    return number


def test_each_item_gets_its_own_result_over_tcp(monkeypatch):
    monkeypatch.setattr(socket, "socketpair", tcp_pair)
    with Pool(2, context=CONTEXT) as pool:
        assert pool.map(sometimes_slow, range(6000), 1) == list(range(6000))


def test_late_bytes_mix_up_nothing_and_a_death_fails_one_task(slow_sockets):
    def task(number):
        return os._exit(3) if number == 500 else sometimes_slow(number)

    with Pool(2, context=CONTEXT) as pool:
        results = pool.imap(task, range(900))
        assert [next(results) for _ in range(500)] == list(range(500))
        with pytest.raises(WorkerDiedError, match="status 3"):
            next(results)
        assert list(results) == list(range(501, 900))


def test_a_withdrawal_names_its_tasks_though_tickets_repeat():
    with contextlib.closing(WorkerSockets()) as sockets:
        tickets = Tickets(sockets.ends.tickets)
        for _ in range(150):
            first, *rest = (sockets.next_ticket() for _ in range(3))
            sockets.flush()
            assert tickets.claim(first)
            withdrawn = set()
            assert wait_for(lambda: withdrawn.update(sockets.withdraw()) or withdrawn >= set(rest))  # noqa: B023
            assert first not in withdrawn
            assert not any(map(tickets.claim, rest))


def test_a_reply_for_another_task_never_becomes_a_result():
    def misname_the_reply():
        send = Channel.send
        Channel.send = lambda self, kind, serial, *rest: send(self, kind, serial + 1, *rest)

    with Pool(1) as pool, pytest.raises(Exception, match="answered task 2, not 1"):
        pool.apply(misname_the_reply)
