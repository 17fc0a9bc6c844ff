defmodule Rexla.Config do
  @moduledoc false
  # Reads and checks the settings of clients. `Rexla.Client` documents them. Whatever EXLA accepts
  # is accepted, so a platform that Rexla lacks is refused only when it is used.

  alias Rexla.Options

  @built_in for name <- [:host, :cuda, :rocm, :tpu], do: {name, [platform: name]}
  @platforms [:host, :cuda, :rocm, :tpu, :pjrt_plugin]
  @keys [:platform, :default_device_id, :automatic_transfers, :memory_fraction, :preallocate]
  @platform_keys %{host: [:device_count], pjrt_plugin: [:device_type, :plugin_path]}

  # Guessed: more than anyone has GPUs to try a mesh for.
  @max_host_devices 64

  @type client :: %{
          platform: atom(),
          device_count: pos_integer() | nil,
          default_device_id: term(),
          automatic_transfers: boolean(),
          memory_fraction: number() | nil,
          preallocate: boolean()
        }

  @spec client!(term()) :: client()
  def client!(name) do
    settings = Keyword.fetch!(clients(), name!(name, :client))
    platform = Options.choice!(settings[:platform] || :host, :platform, @platforms)
    keys = @keys ++ Map.get(@platform_keys, platform, [])

    for {key, _} <- settings, key not in keys do
      raise ArgumentError,
            "the client #{inspect(name)} has the unknown setting #{inspect(key)}; " <>
              "the settings are #{Enum.map_join(keys, ", ", &inspect/1)}"
    end

    boolean = &Options.choice!(Keyword.get(settings, &1, &2), &1, [true, false])

    %{
      platform: platform,
      device_count: if(platform == :host, do: host_devices!(settings[:device_count] || 1)),
      default_device_id: Keyword.get(settings, :default_device_id, 0),
      automatic_transfers: boolean.(:automatic_transfers, platform == :host),
      memory_fraction: fraction!(settings[:memory_fraction]),
      preallocate: boolean.(:preallocate, false)
    }
  end

  @spec max_host_devices() :: pos_integer()
  def max_host_devices, do: @max_host_devices

  @doc "Checks that `name`, which was given as `option`, is that of a client."
  @spec name!(term(), atom()) :: atom()
  def name!(name, option) do
    names = Keyword.keys(clients())
    if name in names, do: name, else: Options.choice!(name, option, names -- [:rocm, :tpu])
  end

  @spec preferred!() :: [atom()]
  def preferred! do
    names = Application.get_env(:rexla, :preferred_clients, [:cuda, :host])
    if not is_list(names), do: Options.refuse!(names, :preferred_clients, "a list of names")
    Enum.map(names, &name!(&1, :preferred_clients))
  end

  @doc "The most bytes that the entries of one cache may hold."
  @spec cache_bytes!() :: non_neg_integer()
  def cache_bytes! do
    case Application.get_env(:rexla, :cache_bytes, 1024 ** 3) do
      bytes when is_integer(bytes) and bytes >= 0 -> bytes
      other -> Options.refuse!(other, :cache_bytes, "an integer from 0 up")
    end
  end

  @doc "An environment variable. An empty one counts as absent."
  @spec variable(String.t()) :: String.t() | nil
  def variable(name), do: with("" <- System.get_env(name), do: nil)

  defp clients do
    given = Application.get_env(:rexla, :clients, [])

    if not (Keyword.keyword?(given) and Enum.all?(Keyword.values(given), &Keyword.keyword?/1)),
      do: Options.refuse!(given, :clients, "a keyword list with a keyword list for each name")

    changed = for {name, own} <- @built_in, do: {name, Keyword.merge(own, given[name] || [])}
    changed ++ Keyword.drop(given, Keyword.keys(@built_in))
  end

  defp host_devices!(count) when count in 1..@max_host_devices, do: count

  defp host_devices!(other),
    do: Options.refuse!(other, :device_count, "an integer from 1 to #{@max_host_devices}")

  defp fraction!(nil), do: nil

  defp fraction!(fraction) when is_number(fraction) and fraction > 0 and fraction <= 1,
    do: fraction

  defp fraction!(other), do: Options.refuse!(other, :memory_fraction, "above 0 and at most 1")
end
