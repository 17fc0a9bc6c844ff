defmodule Rexla.MemoryMapTest do
  use ExUnit.Case
  alias Rexla.{Buffer, Client}
  alias Rexla.MemoryMap.Bars

  test "spans cover each region, and a large buffer is a region of its own" do
    bytes = 65 * 1024 ** 2
    buffer = Buffer.from_binary(<<0::size(bytes * 8)>>, {:u, 8}, {bytes}, client: :host)
    map = Client.memory_map(buffer.client)

    assert Enum.any?(map.regions, &match?(%{pool: :large, spans: [{true, ^bytes, 1} | _]}, &1))
    for region <- map.regions, do: assert(Enum.sum_by(region.spans, &elem(&1, 1)) == region.bytes)
    assert bytes <= map.allocated and map.allocated <= min(map.reserved, map.peak)
    Buffer.deallocate(buffer)
  end

  test "a cell is free or used only if all of it is" do
    spans = [{true, 250, 2}, {false, 449, 0}, {true, 1, 1}, {false, 300, 0}]
    assert [%{cells: cells, used: 251, buffers: 3}] = Bars.new([region(spans)], 10)
    assert cells == ~w(used used mixed free free free mixed free free free)a
  end

  test "it prints a bar for each kind of region" do
    full = region([{true, 1024, 1}])
    regions = [full, full, region([{true, 256, 2}, {false, 768, 0}]), region([{false, 512, 0}])]

    map = %{
      Client.memory_map(:host)
      | regions: regions,
        allocated: 2304,
        reserved: 3584,
        peak: 3072
    }

    assert inspect(map) == """
           #Rexla.MemoryMap<
             host:0: 2.25 KiB allocated of 3.50 KiB reserved, peak 3.00 KiB
             small  2 × 1.00 KiB  ████████████████████████████████  1.00 KiB in 1 buffer
             small      1.00 KiB  ████████························  256 B in 2 buffers
             small         512 B  ································  empty
           >\
           """

    assert to_string(%{map | regions: []}) =~ ~r/peak 3.00 KiB$/
  end

  defp region(spans), do: %{pool: :small, bytes: Enum.sum_by(spans, &elem(&1, 1)), spans: spans}
end
