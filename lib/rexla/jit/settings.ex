defmodule Rexla.Jit.Settings do
  @moduledoc false
  # The compiler's options, checked. `:program` holds those that change what a function compiles
  # to; the rest only matter to one call. Other libraries' keys are ignored.

  alias Rexla.{Client, Options, Remote}

  @enforce_keys [:client, :program, :cache, :hooks, :debug]
  defstruct @enforce_keys

  @type t :: %__MODULE__{
          client: Client.t(),
          program: keyword(),
          cache: boolean() | String.t(),
          hooks: %{atom() => function() | nil},
          debug: boolean()
        }

  # The last two are what EXLA makes of a mesh.
  @sharding [:mesh, :input_shardings, :output_shardings, :num_partitions, :num_replicas]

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
    for {name, value} when name in @sharding and value not in [nil, [], 1] <- opts,
        do: misplaced!(name, opts[:mesh])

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

  @spec misplaced!(atom(), term()) :: no_return()
  defp misplaced!(:input_shardings, nil) do
    raise ArgumentError,
          "input sharding configuration provided but no device mesh was provided. Use Rexla.shard_jit/3"
  end

  defp misplaced!(name, _mesh) do
    raise ArgumentError,
          "the option #{inspect(name)} does not run a function on several devices. " <>
            "Give Rexla.shard_jit/3 a mesh"
  end

  defp choice(opts, name, [default | _] = choices),
    do: Options.choice!(opts[name] || default, name, choices)

  defp hooks(hooks) do
    if is_map(hooks) and Enum.all?(Map.values(hooks), &(is_nil(&1) or is_function(&1, 1))),
      do: hooks,
      else: Options.refuse!(hooks, :hooks, "a map from names to functions of one argument")
  end
end
