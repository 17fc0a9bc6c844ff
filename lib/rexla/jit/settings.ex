defmodule Rexla.Jit.Settings do
  @moduledoc false
  # The compiler's options, checked. `:program` holds those that change what a function compiles
  # to; the rest only matter to one call. Other libraries' keys are ignored.

  alias Rexla.{Client, Lacking, Options, Remote}

  @enforce_keys [:client, :program, :cache, :hooks, :debug]
  defstruct @enforce_keys

  @type t :: %__MODULE__{
          client: Client.t(),
          program: keyword(),
          cache: boolean() | String.t(),
          hooks: %{atom() => function() | nil},
          debug: boolean()
        }

  # EXLA's options for one program on several devices, each with the value that means one device.
  @unsharded %{mesh: nil, input_shardings: [], num_partitions: 1, num_replicas: 1}

  @keys [
    :client,
    :device_id,
    :precision,
    :hooks,
    :lazy_transfers,
    :cache,
    :debug,
    :checks,
    :memory_budget
  ]

  # These come with most calls, and are spared the comparison of their spelling.
  @usual @keys ++ [:compiler, :on_conflict, :batch_keys, :probe, :mode, :garbage_collect]

  @spec new(keyword()) :: t()
  def new(opts) do
    for {name, value} <- opts,
        is_map_key(@unsharded, name),
        value not in [nil, @unsharded[name]],
        do: Lacking.sharding!(name)

    hooks = hooks(opts[:hooks] || %{})
    lazy = choice(opts, :lazy_transfers, [:opt_in, :never, :always])

    %__MODULE__{
      client: client!(opts),
      program: [
        precision: precision(opts),
        hooks: Enum.sort(for {name, callback} <- Map.to_list(hooks), callback, do: name),
        lazy_transfers: lazy == :always,
        checks: Rexla.Checks.for_compiler(opts),
        memory_budget: Options.memory_budget!(opts[:memory_budget])
      ],
      cache: Options.cache!(Keyword.get(opts, :cache, true) || false),
      hooks: hooks,
      debug: choice(opts, :debug, [false, true])
    }
  end

  @doc "The client that the compiler's options name. Raises at a key that seems to be misspelt."
  @spec client!(keyword()) :: Client.t()
  def client!(opts) do
    for {key, _} = option <- opts,
        key not in @usual,
        do: Options.no_near_miss!(option, @keys, "the compiler Rexla")

    Remote.client!(opts)
  end

  @doc "The `precision` of a product. `:high` means TF32, which is the least that `:default` keeps."
  @spec precision(keyword()) :: :default | :highest
  def precision(opts) do
    with :high <- choice(opts, :precision, [:default, :high, :highest]), do: :default
  end

  defp choice(opts, name, [default | _] = choices),
    do: Options.choice!(opts[name] || default, name, choices)

  defp hooks(hooks) do
    if is_map(hooks) and Enum.all?(Map.values(hooks), &(is_nil(&1) or is_function(&1, 1))),
      do: hooks,
      else: Options.refuse!(hooks, :hooks, "a map from names to functions of one argument")
  end
end
