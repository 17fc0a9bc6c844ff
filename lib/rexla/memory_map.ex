defmodule Rexla.MemoryMap do
  @moduledoc """
  One device's memory at one moment, as returned by `Rexla.Client.memory_map/1`.

  It prints with a bar for each region, and Livebook draws it as
  [a picture](livebook.md#the-map-of-memory). Sizes are in bytes:

    * `:client` - the client, which names the device
    * `:regions` - what Rexla holds from the driver or the operating system, each a `t:region/0`
    * `:reserved` - the sum of their sizes
    * `:allocated` - the part that buffers take up, the dead ones not yet collected included
    * `:peak` - the most that they have taken up
    * `:largest_free_block` - the largest free span
  """

  alias Rexla.{Client, Device, Format, Native}
  alias Rexla.MemoryMap.Bars

  @enforce_keys [:client, :regions, :reserved, :allocated, :peak, :largest_free_block]
  defstruct @enforce_keys

  @typedoc """
  A region's `:spans` cover it from start to end. Each says whether it is used, its size, and how
  many buffers it holds. `:pool` names [the buffers that the region is for](memory.md#regions);
  the names are for people, and may change.
  """
  @type region :: %{
          pool: atom(),
          bytes: pos_integer(),
          spans: [{used? :: boolean(), bytes :: pos_integer(), buffers :: non_neg_integer()}]
        }
  @type t :: %__MODULE__{
          client: Client.t(),
          regions: [region()],
          reserved: non_neg_integer(),
          allocated: non_neg_integer(),
          peak: non_neg_integer(),
          largest_free_block: non_neg_integer()
        }

  @doc false
  @spec new(Client.t()) :: t()
  def new(client) do
    regions = Native.ok!(Native.memory_regions(client.ref))
    spans = Enum.flat_map(regions, & &1.spans)

    %__MODULE__{
      client: client,
      regions: regions,
      reserved: Enum.sum_by(regions, & &1.bytes),
      allocated: Enum.sum(for {true, bytes, _} <- spans, do: bytes),
      peak: Device.statistics(client.ref).peak_in_use,
      largest_free_block: Enum.max([0 | for({false, bytes, _} <- spans, do: bytes)])
    }
  end

  defimpl String.Chars do
    def to_string(map), do: Bars.text(map, :infinity)
  end

  defimpl Inspect do
    def inspect(map, opts), do: Format.inspected(@for, Bars.text(map, opts.limit))
  end
end
