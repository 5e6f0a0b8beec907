"""The check must be able to fail. It reads a CPU's programs as it does a GPU's."""

import jax
import jax.numpy as jnp
from jax import lax

from tools.gpu_check.hlo import Chunk

TABLES = {"memory": ("f32", 300 * 7)}


def text_of(step):
    loop = jax.jit(lambda memory: lax.fori_loop(0, 5, step, (memory, 0.0)), donate_argnums=0)
    return loop.lower(jnp.ones((300, 7))).compile().as_text()


def in_place(i, carry):
    memory, total = carry
    total = lax.fori_loop(0, 40, lambda j, total: total + memory[j, 0], total)
    return memory.at[i].set(total), total


def test_a_step_that_writes_in_place_has_no_fault_and_its_kernels_are_counted():
    chunk = Chunk(text_of(in_place))
    assert not chunk.faults(TABLES) and 3 <= chunk.kernels() <= 20


def test_each_branch_and_each_loop_of_unknown_length_is_a_wait():
    def waits_twice(i, carry):
        memory, total = carry
        total = lax.fori_loop(0, i, lambda j, total: total + memory[j, 0], total)
        return memory, lax.cond(total > 2, lambda: jnp.sort(memory[i])[0], lambda: total)

    chunk = Chunk(text_of(waits_twice))
    assert chunk.waits() == 2 and chunk.faults(TABLES) == ["a wait for the host"]


def test_a_copy_of_the_memory_a_callback_and_a_collective_are_found():
    def reads_after_writing(i, carry):
        memory, total = carry
        written = memory.at[i].set(total)
        return written, (lax.optimization_barrier(written)[i % 3] * memory[i // 2]).sum()

    def prints(i, carry):
        jax.debug.print("{}", i)
        return carry[0], carry[1] + i

    assert Chunk(text_of(reads_after_writing)).faults(TABLES) == ["a copy of the memory"]
    assert Chunk(text_of(prints)).faults(TABLES) == ["a host callback"]
    summing = text_of(in_place).replace(" add(", " all-reduce(")
    assert Chunk(summing).faults(TABLES) == ["a collective (all-reduce)"]
