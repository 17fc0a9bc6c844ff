Code.require_file("support.exs", __DIR__)

defmodule Rexla.GiveBackTest do
  # These read the allocator's totals, so nothing else may run beside them.
  use ExUnit.Case, async: false
  import Rexla.CoreSupport
  alias Rexla.{Buffer, Client}

  test "a few survivors keep their values, and little else stays reserved or resident" do
    in_new_vm do
      client = Client.fetch!()
      reserved = fn -> Client.get_memory_statistics(client).reserved end
      data = fn byte -> :binary.copy(:binary.copy(<<byte>>, 2000), 1000) end
      before = resident()
      all = for byte <- 1..240, do: {byte, buffer(data.(byte))}
      {kept, dead} = Enum.split_with(all, fn {byte, _} -> rem(byte, 30) == 0 end)
      for {_, buffer} <- dead, do: Buffer.deallocate(buffer)
      :erlang.garbage_collect()

      # On a GPU each pins a region, and on the host its own pages.
      each = if client.platform == :host, do: 2_100_000, else: 10 * 2 ** 20
      assert eventually(fn -> reserved.() <= length(kept) * each end)
      assert eventually(fn -> client.platform != :host or resident() - before < 100 * 2 ** 20 end)

      again = for byte <- 1..20, do: {byte, buffer(data.(byte))}
      assert Enum.all?(kept ++ again, fn {byte, it} -> Buffer.to_binary(it) == data.(byte) end)
    end
  end

  test "a binary that is a part of a buffer does not keep the rest alive" do
    data = :rand.bytes(2 ** 22)
    before = settled()
    buffer = buffer(data)
    limits = [100, 2 ** 18, 2 ** 18 + 1, 3 * 2 ** 20]
    parts = for limit <- limits, do: Buffer.to_binary(buffer, limit: limit)
    Buffer.deallocate(buffer)
    assert allocated(Client.fetch!()) <= before
    assert parts == for(limit <- limits, do: binary_part(data, 0, limit))
  end
end
