"""Runs a translated kernel. A warp goes as far as it can before the next one starts, so a missing barrier shows."""

import ctypes
import functools

import numba
import numpy as np
from llvmlite import binding

from emulator import translate
from emulator.translate import BARRIER, DONE, MAILBOX, MATRICES, MATRICES_TRANSPOSED, MMA_HALF, RESUME, SHUFFLE

_WARP = 32
_DIVERGED = len(translate.FAULTS)
_FAULTS = [*translate.FAULTS, "threads that wait at different instructions"]
_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
_Thread = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64)


class Fault(BaseException):
    """Not an Exception, so that the dispatcher does not hide it behind the next kernel."""


@numba.njit
def _multiply(mail, is_half, halves):
    """The fragments of mma.sync, as the PTX manual lays them out."""
    reals, a, b = mail.view(np.float32), np.zeros((16, 16), np.float32), np.zeros((8, 16), np.float32)
    for lane in range(_WARP):
        g, q = divmod(lane, 4)
        for word in range(6):
            matrix, row, u = (a, g + 8 * (word % 2), word // 2) if word < 4 else (b, g, word - 4)
            if is_half:
                matrix[row, 2 * q + 8 * u] = halves[mail[lane, word] & 0xFFFF]
                matrix[row, 2 * q + 8 * u + 1] = halves[mail[lane, word] >> 16]
            else:
                matrix[row, q + 4 * u] = reals[lane, word]
    for lane in range(_WARP):
        for word in range(4):
            total = np.float64(reals[lane, 6 + word])
            for k in range(16 if is_half else 8):
                total += np.float64(a[lane // 4 + 8 * (word // 2), k]) * b[lane % 4 * 2 + word % 2, k]
            reals[lane, word] = total


@numba.njit
def _exchange(reason, registers, halves):
    mail = np.empty((_WARP, 10), np.uint32)
    for lane in range(_WARP):
        for word in range(10):
            mail[lane, word] = registers[lane, MAILBOX + word]
    if reason > MATRICES_TRANSPOSED:
        _multiply(mail, reason == MMA_HALF, halves)
    for lane in range(_WARP):
        g, q = divmod(lane, 4)
        for word in range(4):
            if reason == SHUFFLE:
                value = mail[lane ^ mail[lane, 1], 0]
            elif reason == MATRICES:
                value = mail[8 * word + g, q]
            elif reason == MATRICES_TRANSPOSED:
                low, high = mail[8 * word + 2 * q, g // 2], mail[8 * word + 2 * q + 1, g // 2]
                value = low >> 16 * (g % 2) & 0xFFFF | (high >> 16 * (g % 2) & 0xFFFF) << 16
            else:
                value = mail[lane, word]
            registers[lane, MAILBOX + word] = value


@numba.njit
def _run(thread, registers, context, shared, blocks, backwards, halves):
    def ordered(count):
        return range(count - 1, -1, -1) if backwards else range(0, count, 1)

    for block in ordered(blocks):
        shared[:] = 0xFF
        for number in range(len(registers)):
            registers[number, RESUME], registers[number, translate.THREAD] = 0, number
            registers[number, translate.BLOCK] = block
        reason = BARRIER
        while reason != DONE:
            for warp in ordered(len(registers) // _WARP):
                lanes = registers[warp * _WARP : (warp + 1) * _WARP]
                while True:
                    for lane in ordered(_WARP):
                        reason = thread(lanes[lane].ctypes.data, context.ctypes.data)
                    if context[translate.FAULT] or (lanes[:, RESUME] != lanes[0, RESUME]).any():
                        return context[translate.FAULT] or _DIVERGED
                    if reason <= BARRIER:
                        break
                    _exchange(reason, lanes, halves)
            if (registers[:, RESUME] != registers[0, RESUME]).any():
                return _DIVERGED
    return 0


class Program:
    def __init__(self, ptx):
        self.translation = translate.Translation(ptx)
        module = binding.parse_assembly(self.translation.text)
        module.verify()
        host = {"cpu": binding.get_host_cpu_name(), "features": binding.get_host_cpu_features().flatten()}
        machine = binding.Target.from_default_triple().create_target_machine(opt=0, jit=True, **host)
        self._engine = binding.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self._thread = _Thread(self._engine.get_function_address("thread"))

    def run(self, blocks, threads, arguments, readable, writable, backwards):
        """`arguments` are bytes. The bounds are pairs of addresses."""
        kernel = self.translation
        assert threads == kernel.threads <= 1024 and threads % _WARP == 0 and 0 < blocks < 2**31
        assert kernel.shared_bytes <= 48 << 10 and sum(kernel.parameters[-1]) <= 4096
        plan, shared = np.zeros(sum(kernel.parameters[-1]), np.uint8), np.empty(kernel.shared_bytes, np.uint8)
        for (offset, size), argument in zip(kernel.parameters, arguments, strict=True):
            plan[offset : offset + size] = np.frombuffer(argument, np.uint8).reshape(size)
        context = np.zeros(translate.CONTEXT_SIZE, np.int64)
        context[translate.PLAN : translate.READABLE] = plan.ctypes.data, plan.size, shared.ctypes.data, shared.size
        for first, bounds in ((translate.READABLE, readable), (translate.WRITABLE, writable)):
            context[first : first + 2 * len(bounds)] = np.ravel(bounds)
        registers = np.full((threads, kernel.slots), -1, np.int64)
        registers[:, RESUME] = 0
        if fault := _run(self._thread, registers, context, shared, blocks, backwards, _HALVES):
            raise Fault(_FAULTS[fault])


program_of = functools.cache(Program)
