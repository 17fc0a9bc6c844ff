defmodule Rexla.Client do
  @moduledoc """
  One device, with its memory and its compiled programs.

  A client is opened on first use and stays open. Every function in Rexla that takes options picks
  its client from these two:

    * `:client` - `:host`, `:cuda` or a `Rexla.Client`. The default is
      `config :rexla, :default_client`, else `:cuda` if there is a usable GPU, else `:host`
    * `:device_id` - which GPU, counted from 0

  ## Examples

      iex> Rexla.Client.fetch!(client: :host).platform
      :host

  """

  require Logger
  alias Rexla.{Lock, Native, Options}

  @derive {Inspect, only: [:platform, :device_id, :name]}
  @enforce_keys [:platform, :device_id, :name, :ref]
  defstruct @enforce_keys

  @type platform :: :host | :cuda
  @type t :: %__MODULE__{
          platform: platform(),
          device_id: non_neg_integer(),
          name: String.t(),
          ref: reference()
        }

  @platforms [:host, :cuda]

  @doc """
  Returns the client that `opts` name.

  Raises `Rexla.Error` if that is `:cuda` and there is no usable GPU.
  """
  @spec fetch!(keyword()) :: t()
  def fetch!(opts \\ []) do
    case opts[:client] do
      %__MODULE__{} = client -> client
      nil -> open(default_platform(), device_id(opts))
      platform -> open(Options.choice!(platform, :client, @platforms), device_id(opts))
    end
  end

  @doc """
  Returns the number of devices of a platform: 1 for `:host`, and 0 for `:cuda` without a driver.
  """
  @spec device_count(platform()) :: non_neg_integer()
  def device_count(platform) do
    with :cuda <- Options.choice!(platform, :client, @platforms),
         {:ok, count} <- Native.cuda_count() do
      count
    else
      :host -> 1
      {:error, _} -> 0
    end
  end

  # The state of the allocator, in bytes.
  @doc false
  @spec memory(t()) :: %{
          in_use: non_neg_integer(),
          peak_in_use: non_neg_integer(),
          reserved: non_neg_integer(),
          largest_free_block: non_neg_integer()
        }
  def memory(%__MODULE__{ref: ref}), do: Native.ok!(Native.client_memory(ref))

  @doc """
  Waits until the device has finished all work given to it so far.

  Reading a result waits by itself, so this is only needed for timing.
  """
  @spec synchronize(t()) :: :ok
  def synchronize(%__MODULE__{ref: ref}), do: Native.ok!(Native.client_synchronize(ref))

  defp device_id(opts) do
    case opts[:device_id] || 0 do
      id when is_integer(id) and id >= 0 -> id
      other -> Options.refuse!(other, :device_id, "an integer from 0 up")
    end
  end

  defp default_platform do
    case Application.get_env(:rexla, :default_client) do
      nil -> once(:default, &detect_platform/0)
      platform -> Options.choice!(platform, :default_client, @platforms)
    end
  end

  defp detect_platform do
    if Native.ok!(Native.cuda_count()) == 0, do: :host, else: open(:cuda, 0).platform
  rescue
    error in Rexla.Error ->
      Logger.warning("Rexla will run on the CPU, because CUDA is not usable: #{error.message}")
      :host
  end

  defp open(platform, device_id) do
    once({platform, device_id}, fn ->
      {ref, name} = Native.ok!(open_device(platform, device_id))
      %__MODULE__{platform: platform, device_id: device_id, name: name, ref: ref}
    end)
  end

  defp open_device(:cuda, device_id), do: Native.cuda_open(device_id)
  defp open_device(:host, 0), do: Native.host_open(setting("REXLA_CPU_LEVEL"), cpu_threads())
  defp open_device(:host, other), do: Options.refuse!(other, :device_id, "0 on the host")

  defp cpu_threads do
    with text when is_binary(text) <- setting("REXLA_CPU_THREADS") do
      case Integer.parse(text) do
        {count, ""} when count in 1..4096 -> count
        _ -> raise ArgumentError, "REXLA_CPU_THREADS must be from 1 to 4096, got: #{text}"
      end
    end
  end

  defp setting(name), do: with("" <- System.get_env(name), do: nil)

  # Nx may call the backend while a project compiles, before any application has started.
  defp once(name, compute) do
    key = {__MODULE__, name}

    with nil <- :persistent_term.get(key, nil) do
      {:ok, _} = Application.ensure_all_started(:rexla)

      Lock.hold(key, fn ->
        :persistent_term.get(key, nil) || tap(compute.(), &:persistent_term.put(key, &1))
      end)
    end
  end
end
