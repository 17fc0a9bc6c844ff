defmodule Rexla.Client do
  @moduledoc """
  A named platform and one of its devices, with that device's memory and compiled programs.

  A client is opened on first use and stays open. Every function in Rexla that takes options picks
  its client from these two:

    * `:client` - a client or its name. The default is `default_name/0`
    * `:device_id` - which of its devices, counted from 0. The default is the client's `:default_device_id`

  ## Configuration

  The clients `:host` and `:cuda` always exist. The configuration can change them and add others:

      config :rexla, :clients,
        cuda: [memory_fraction: 0.5],
        second: [platform: :cuda, default_device_id: 1]

  [Options](options.md#clients) lists the settings, which are read on a client's first use. Names for
  one device share its memory, so nothing is copied between them, and their memory fractions add up.

  ## Examples

      iex> Rexla.Client.fetch!(:host).platform
      :host

  """

  require Logger
  alias Rexla.{Config, Device, Lock, MemoryMap, Native, Options}

  @derive {Inspect, only: [:name, :platform, :device_id, :description]}
  @enforce_keys [
    :name,
    :platform,
    :device_id,
    :description,
    :device_count,
    :default_device_id,
    :automatic_transfers,
    :ref
  ]
  defstruct @enforce_keys

  @typedoc "The CPU, or NVIDIA's GPUs."
  @type platform :: :host | :cuda
  @type t :: %__MODULE__{
          name: atom(),
          platform: platform(),
          device_id: non_neg_integer(),
          description: String.t(),
          device_count: pos_integer(),
          default_device_id: non_neg_integer(),
          automatic_transfers: boolean(),
          ref: reference()
        }

  @typedoc "See `get_memory_statistics/1`."
  @type memory_statistics :: %{
          allocated: non_neg_integer(),
          peak: non_neg_integer(),
          per_device: %{non_neg_integer() => non_neg_integer()},
          reserved: non_neg_integer(),
          largest_free_block: non_neg_integer(),
          fragmentation: float()
        }

  @doc """
  Returns the client with this name, or the one that the options `:client` and `:device_id` name.

  Raises `Rexla.Error` if its platform is not usable here.
  """
  @spec fetch!(t() | atom() | keyword()) :: t()
  def fetch!(name_or_opts \\ [])

  def fetch!(opts) when is_list(opts),
    do: fetch(opts[:client] || default_name(), opts[:device_id])

  def fetch!(name), do: fetch(name, nil)

  @doc """
  Returns `config :rexla, :default_client`, or else the first usable client in
  `config :rexla, :preferred_clients`, which is `[:cuda, :host]` by default.
  """
  @spec default_name() :: atom()
  def default_name do
    case Application.get_env(:rexla, :default_client) do
      nil -> Lock.once({__MODULE__, :preferred}, &first_usable/0)
      name -> Lock.once({__MODULE__, name}, fn -> Config.name!(name, :default_client) end)
    end
  end

  @doc """
  Returns the number of devices of each platform that has any.

  ## Examples

      iex> Rexla.Client.get_supported_platforms().host
      1

  """
  @spec get_supported_platforms() :: %{platform() => pos_integer()}
  def get_supported_platforms do
    for platform <- [:host, :cuda], count = device_count(platform), count > 0, into: %{} do
      {platform, count}
    end
  end

  @doc """
  Returns the number of devices of a platform. For `:host` that is the `:device_count` of the client of
  that name, and for `:cuda` without a driver it is 0.
  """
  @spec device_count(platform()) :: non_neg_integer()
  def device_count(platform) do
    platform |> Options.choice!(:platform, [:host, :cuda]) |> of_platform() |> Device.count!()
  rescue
    Rexla.Error -> 0
  end

  @doc """
  Returns the state of the memory on all of the client's devices, in bytes.

    * `:allocated` - what buffers take up, the dead ones that are not collected yet included
    * `:peak` - the most that they have taken up, summed over the devices
    * `:per_device` - `:allocated` for each device id
    * `:reserved` - what Rexla holds from the driver or the operating system, in use or not
    * `:largest_free_block` - the largest buffer that fits without reserving more
    * `:fragmentation` - from 0.0 to 1.0: how much of the unused reserve lies outside each device's
      largest free block

  `memory_map/1` shows where those bytes are.

  ## Examples

      iex> statistics = Rexla.Client.get_memory_statistics(Rexla.Client.fetch!(:host))
      iex> statistics.per_device == %{0 => statistics.allocated}
      true

  """
  @spec get_memory_statistics(t()) :: memory_statistics()
  def get_memory_statistics(%__MODULE__{} = client) do
    devices = for {id, ref} <- devices(client), do: {id, Device.statistics(ref)}
    all = fn field -> for {_, statistics} <- devices, do: statistics[field] end
    [allocated, reserved] = [Enum.sum(all.(:in_use)), Enum.sum(all.(:reserved))]
    {free, largest} = {reserved - allocated, all.(:largest_free_block)}
    unopened = Map.new(0..(client.device_count - 1), &{&1, 0})

    %{
      allocated: allocated,
      peak: Enum.sum(all.(:peak_in_use)),
      per_device: Enum.into(devices, unopened, fn {id, device} -> {id, device.in_use} end),
      reserved: reserved,
      largest_free_block: Enum.max(largest),
      fragmentation: if(free > 0, do: 1 - Enum.sum(largest) / free, else: 0.0)
    }
  end

  @doc """
  Returns the regions that Rexla holds on one device, and what is used of each. IEx and Livebook
  show it as a picture. It takes a client, or what `fetch!/1` takes.

  ## Examples

      iex> map = Rexla.Client.memory_map(:host)
      iex> map.reserved == Enum.sum_by(map.regions, & &1.bytes)
      true

  """
  @spec memory_map(t() | atom() | keyword()) :: MemoryMap.t()
  def memory_map(client \\ []), do: MemoryMap.new(fetch!(client))

  @doc """
  Lowers the `:peak` of `get_memory_statistics/1` to what is allocated now.
  """
  @spec reset_peak_memory(t()) :: :ok
  def reset_peak_memory(%__MODULE__{} = client) do
    Enum.each(devices(client), fn {_, ref} -> Native.ok!(Native.memory_reset_peak(ref)) end)
  end

  @doc """
  Waits until the device has finished all work given to it so far.

  Reading a result waits by itself, so this is only needed for timing, and before freeing memory
  that a tensor has borrowed. It raises if a GPU has refused queued work since the last call.
  """
  @spec synchronize(t()) :: :ok
  def synchronize(%__MODULE__{ref: ref}), do: Native.ok!(Native.client_synchronize(ref))

  @doc false
  @spec to_infeed(t(), term(), term()) :: no_return()
  def to_infeed(_client, _device_id, _data), do: no_feeds!()

  @doc false
  @spec from_outfeed(t(), term(), term(), term(), term()) :: no_return()
  def from_outfeed(_client, _device_id, _typespecs, _pid, _ref), do: no_feeds!()

  @spec no_feeds!() :: no_return()
  defp no_feeds! do
    raise ArgumentError,
          "infeed and outfeed are not supported by Rexla; use hooks or Nx.runtime_call"
  end

  defp of_platform(:host), do: Config.client!(:host)
  defp of_platform(:cuda), do: %{platform: :cuda}

  # The client's own reference goes in, so that one from another VM is refused.
  defp devices(client) do
    client.platform
    |> Device.opened()
    |> Map.filter(fn {id, _} -> id < client.device_count end)
    |> Map.put(client.device_id, client.ref)
  end

  defp fetch(%__MODULE__{device_id: own} = client, id) when id in [nil, own], do: client
  defp fetch(%__MODULE__{name: name}, id), do: fetch(name, id)

  defp fetch(name, nil) do
    Lock.once({__MODULE__, name, nil}, fn ->
      settings = Config.client!(name)
      Device.id!(settings, settings.default_device_id, :default_device_id)
      fetch(name, settings.default_device_id)
    end)
  end

  defp fetch(name, id), do: Lock.once({__MODULE__, name, id}, fn -> open(name, id) end)

  defp open(name, id) do
    %{platform: platform} = settings = Config.client!(name)
    device = Device.open!(platform, Device.id!(settings, id, :device_id))
    Device.grant!(device, settings.memory_fraction, settings.preallocate and platform != :host)

    %__MODULE__{
      name: name,
      platform: platform,
      device_id: id,
      description: device.description,
      device_count: Device.count!(settings),
      default_device_id: settings.default_device_id,
      automatic_transfers: settings.automatic_transfers,
      ref: device.ref
    }
  end

  defp first_usable do
    preferred = Config.preferred!()

    Enum.find(preferred, &usable?/1) ||
      raise Rexla.Error,
        reason: :unavailable,
        message: "none of the :preferred_clients #{inspect(preferred)} is usable here"
  end

  # A machine with no driver is ordinary. One whose driver does not work deserves a word.
  defp usable?(name) do
    Device.count!(Config.client!(name)) > 0 and is_struct(fetch(name, nil))
  rescue
    error in Rexla.Error ->
      Logger.warning(
        "Rexla passes over the client #{inspect(name)}, because CUDA is not usable: " <>
          error.message
      )

      false
  end
end
