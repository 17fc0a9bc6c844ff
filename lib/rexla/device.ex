defmodule Rexla.Device do
  @moduledoc false
  # The GPUs, and the devices as which the host appears. Each is opened once, however many clients name
  # it, and is never closed.

  alias Rexla.{Client, Config, DiskCache, Lock, Native, Options}

  # What EXLA takes of a card when it preallocates.
  @preallocated_fraction 0.9

  @type t :: %{ref: reference(), description: String.t(), bytes: pos_integer()}
  @type statistics :: %{
          in_use: non_neg_integer(),
          peak_in_use: non_neg_integer(),
          reserved: non_neg_integer(),
          largest_free_block: non_neg_integer()
        }

  @doc "The devices of a client. 0 if its platform is absent. Raises if that is there and does not work."
  @spec count!(Config.client() | %{platform: :cuda}) :: non_neg_integer()
  def count!(%{platform: :host, device_count: count}), do: count

  def count!(%{platform: :cuda}),
    do: Lock.once({__MODULE__, :cuda}, fn -> Native.ok!(Native.cuda_count()) end)

  def count!(_settings), do: 0

  @doc "Checks a device id that was given as `option`. `open!/2` says why a platform has none."
  @spec id!(Config.client(), term(), atom()) :: non_neg_integer()
  def id!(settings, id, option) do
    if not is_integer(id) or id < 0, do: Options.refuse!(id, option, "an integer from 0 up")

    case count!(settings) do
      count when count == 0 or id < count -> id
      1 when settings.platform == :host -> Options.refuse!(id, option, "0 on the host")
      count -> Options.choice!(id, option, Enum.to_list(0..(count - 1)))
    end
  end

  @spec open!(atom(), non_neg_integer()) :: t()
  def open!(platform, id) do
    Lock.once({__MODULE__, platform, id}, fn ->
      {ref, description, bytes} = Native.ok!(open(platform, id, Config.cache_bytes!()))
      %{ref: ref, description: description, bytes: bytes}
    end)
  end

  @doc "The references of a platform's open devices, by id."
  @spec opened(Client.platform()) :: %{non_neg_integer() => reference()}
  def opened(platform) do
    count =
      if platform == :host,
        do: Config.max_host_devices(),
        else: :persistent_term.get({__MODULE__, :cuda}, 0)

    for id <- 0..(count - 1)//1,
        device = :persistent_term.get({__MODULE__, platform, id}, nil),
        into: %{},
        do: {id, device.ref}
  end

  @doc "The references of all open devices."
  @spec opened() :: [reference()]
  def opened, do: Enum.flat_map([:host, :cuda], &Map.values(opened(&1)))

  @doc "Applies one client's `:memory_fraction` and `:preallocate`."
  @spec grant!(t(), number() | nil, boolean()) :: :ok
  def grant!(_device, nil, false), do: :ok

  def grant!(device, fraction, preallocate) do
    bytes = trunc(device.bytes * (fraction || @preallocated_fraction))
    Native.ok!(Native.memory_grant(device.ref, bytes, preallocate))
  end

  @spec statistics(reference()) :: statistics()
  def statistics(ref), do: Native.ok!(Native.memory_statistics(ref))

  defp open(:cuda, id, cache_bytes), do: Native.cuda_open(id, cache_bytes, DiskCache.settings!())

  defp open(:host, 0, cache_bytes),
    do: Native.host_open(Config.variable("REXLA_CPU_LEVEL"), cpu_threads(), cache_bytes)

  defp open(:host, _id, cache_bytes) do
    first = open!(:host, 0)

    with {:ok, ref} <- Native.host_open_beside(first.ref, cache_bytes),
         do: {:ok, {ref, first.description, first.bytes}}
  end

  defp open(platform, _id, _cache_bytes) do
    message = "Rexla does not support the platform #{inspect(platform)}; it has :host and :cuda"
    {:error, {:unavailable, message}}
  end

  defp cpu_threads do
    with text when is_binary(text) <- Config.variable("REXLA_CPU_THREADS") do
      case Integer.parse(text) do
        {count, ""} when count in 1..4096 -> count
        _ -> raise ArgumentError, "REXLA_CPU_THREADS must be from 1 to 4096, got: #{text}"
      end
    end
  end
end
