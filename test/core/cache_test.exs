defmodule Rexla.CacheTest do
  # Filling the cache would evict what other tests expect to find there.
  use ExUnit.Case, async: false
  alias Rexla.Cache

  test "it is bounded, and keeps what is in use" do
    kept = make_ref()
    Cache.fetch(:rexla_jit, kept, fn -> :first end)

    for n <- 1..3000 do
      Cache.fetch(:rexla_jit, {kept, n}, fn -> n end)
      assert Cache.fetch(:rexla_jit, kept, fn -> :again end) == :first
    end

    assert :ets.info(:rexla_jit, :size) <= 1024
  end

  test "a failure is not kept, and a killed computation passes to the next caller" do
    {key, test} = {make_ref(), self()}
    assert_raise RuntimeError, fn -> Cache.fetch(:rexla_jit, key, fn -> raise "no" end) end

    stuck = fn ->
      send(test, :computing)
      Process.sleep(:infinity)
    end

    first = spawn(fn -> Cache.fetch(:rexla_jit, key, stuck) end)
    assert_receive :computing
    second = Task.async(fn -> Cache.fetch(:rexla_jit, key, fn -> :second end) end)
    assert Task.yield(second, 50) == nil
    Process.exit(first, :kill)
    assert Task.await(second) == :second
  end
end
