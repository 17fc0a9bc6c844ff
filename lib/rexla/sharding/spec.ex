defmodule Rexla.Sharding.Spec do
  @moduledoc false
  # Checks a mesh, and reads what a user says of the tensors in a container as one sharding for each.

  alias Nx.Defn.Composite
  alias Nx.Tensor, as: T
  alias Rexla.{Client, Tree, Value}

  @typedoc "For each axis of a tensor, vectorized ones first, the axes of the mesh that cut it."
  @type cuts :: [[non_neg_integer()]]

  @doc "The extents of a mesh."
  @spec mesh!(term()) :: tuple()
  def mesh!(mesh) do
    with %Nx.Mesh{shape: shape} when is_tuple(shape) <- mesh,
         true <- Enum.all?(Tuple.to_list(shape), &(is_integer(&1) and &1 > 0)) do
      shape
    else
      _ ->
        raise ArgumentError,
              "expected an Nx.Mesh whose :shape is a tuple of positive integers, got: #{inspect(mesh)}"
    end
  end

  @doc "A client for each device of the mesh, from `first` on."
  @spec clients!(tuple(), Client.t()) :: [Client.t()]
  def clients!(mesh, %Client{device_id: id, device_count: count} = first) do
    last = id + Tuple.product(mesh) - 1

    if last >= count do
      remedy =
        first.platform == :host &&
          ". To try a mesh on the CPU, set config :rexla, :clients, " <>
            "#{first.name}: [device_count: #{last + 1}]"

      raise ArgumentError,
            "the mesh #{inspect(mesh)} needs the devices #{id} to #{last}, " <>
              "and the client #{inspect(first.name)} has only #{count}#{remedy || ""}"
    end

    for id <- id..last, do: Client.fetch!(client: first, device_id: id)
  end

  @doc "The number of shards that these axes of the mesh make."
  @spec count(tuple(), [non_neg_integer()]) :: pos_integer()
  def count(mesh, axes), do: Enum.product_by(axes, &elem(mesh, &1))

  @doc """
  The cuts of each tensor in `container`, or `nil` where `spec` is silent. `name` is what errors call
  the container, and `kind` is `"input"` or `"output"`.
  """
  @spec resolve!(term(), term(), tuple(), {String.t(), String.t()}) :: [cuts() | nil]
  def resolve!(spec, container, mesh, {name, kind}) do
    {numbered, count} = Composite.traverse(container, 0, &{{:leaf, &2, &1}, &2 + 1})

    given =
      for {{:leaf, at, tensor}, sharding, path} <- match(spec, numbered, [name]), into: %{} do
        {at, with_path(path, fn -> cuts!(sharding, tensor, mesh, kind) end)}
      end

    for at <- 0..(count - 1)//1, do: given[at]
  end

  @doc "As `resolve!/4`, where silence means replicated."
  @spec resolve_all!(term(), term(), tuple(), String.t()) :: [cuts()]
  def resolve_all!(spec, container, mesh, name) do
    spec
    |> resolve!(container, mesh, {name, "input"})
    |> Enum.zip_with(Tree.leaves(container), &(&1 || Enum.map(extents(&2), fn _ -> [] end)))
  end

  @doc "Raises unless the cuts leave equal shards."
  @spec even!(Value.tensor(), cuts(), tuple(), String.t()) :: :ok
  def even!(tensor, cuts, mesh, name) do
    for {{extent, axes}, axis} <- Enum.with_index(Enum.zip(extents(tensor), cuts)),
        rem(extent, count(mesh, axes)) != 0 do
      raise ArgumentError,
            "cannot cut axis #{axis} of a #{Value.describe(tensor)} tensor in #{name} " <>
              "into #{count(mesh, axes)} equal shards"
    end

    :ok
  end

  @doc "The tensor with each extent changed by `fun`, which also gets the number of shards along it."
  @spec resize(Value.tensor(), cuts(), tuple(), (pos_integer(), pos_integer() -> pos_integer())) ::
          Value.tensor()
  def resize(%T{vectorized_axes: vectorized} = tensor, cuts, mesh, fun) do
    extents = Enum.zip_with(extents(tensor), cuts, &fun.(&1, count(mesh, &2)))
    {outer, inner} = Enum.split(extents, length(vectorized))

    %{
      tensor
      | shape: List.to_tuple(inner),
        vectorized_axes: Enum.zip(Keyword.keys(vectorized), outer)
    }
  end

  @doc "Cuts as a user writes them."
  @spec to_map(cuts(), Value.tensor()) :: Rexla.Sharding.tensor_sharding()
  def to_map(cuts, %T{vectorized_axes: vectorized} = tensor) do
    keys = Keyword.keys(vectorized) ++ Nx.axes(tensor)
    for {key, [_ | _] = axes} <- Enum.zip(keys, cuts), into: %{}, do: {key, axes}
  end

  defp extents(%T{vectorized_axes: vectorized, shape: shape}),
    do: Keyword.values(vectorized) ++ Tuple.to_list(shape)

  # Pairs each tensor under `node` with its part of `spec`. A path is reversed.
  defp match(nil, _node, _path), do: []

  defp match(spec, {:leaf, _, _} = leaf, path), do: [{leaf, spec, path}]

  defp match(spec, node, path) when is_tuple(spec) and tuple_size(spec) == tuple_size(node) do
    Enum.flat_map(
      0..(tuple_size(spec) - 1)//1,
      &match(elem(spec, &1), elem(node, &1), [&1 | path])
    )
  end

  # Its other fields are the container's own.
  defp match(%module{} = spec, %module{} = node, path) do
    for {key, part} <- Map.from_struct(node),
        leaves(part, path) != [],
        pair <- match(Map.fetch!(spec, key), part, [key | path]),
        do: pair
  end

  defp match(spec, node, path) when is_map(spec) and not is_struct(spec) do
    if Enum.all?(Map.values(spec), &is_list/1),
      do: for({leaf, path} <- leaves(node, path), do: {leaf, spec, path}),
      else:
        Enum.flat_map(spec, fn {key, part} ->
          match(part, fetch!(node, key, path), [key | path])
        end)
  end

  defp match(spec, _node, path) do
    raise ArgumentError,
          "the sharding of #{name(path)} must be a map, or a tuple of the same size as that, " <>
            "got: #{inspect(spec)}"
  end

  defp fetch!(node, key, _path) when is_map_key(node, key), do: Map.fetch!(node, key)

  defp fetch!(_node, key, path),
    do:
      raise(
        ArgumentError,
        "the sharding of #{name(path)} has the key #{inspect(key)}, which that lacks. " <>
          "An axis takes a list of the mesh's, as in %{0 => [0]}"
      )

  defp leaves({:leaf, _, %T{}} = leaf, path), do: [{leaf, path}]
  defp leaves(tuple, path) when is_tuple(tuple), do: leaves(Tuple.to_list(tuple), path)
  defp leaves(map, path) when is_map(map), do: each(Map.to_list(map), path)

  defp leaves([_ | _] = list, path),
    do: if(List.improper?(list), do: [], else: each(Enum.with_index(list, &{&2, &1}), path))

  defp leaves(_other, _path), do: []

  defp each(pairs, path),
    do: Enum.flat_map(pairs, fn {key, part} -> leaves(part, [key | path]) end)

  defp with_path(path, fun) do
    fun.()
  rescue
    error in ArgumentError ->
      reraise ArgumentError, "in the sharding of #{name(path)}, #{error.message}", __STACKTRACE__
  end

  defp name(path) do
    [root | keys] = Enum.reverse(path)
    root <> Enum.map_join(keys, &"[#{inspect(&1)}]")
  end

  defp cuts!(sharding, tensor, mesh, kind) do
    if not (is_non_struct_map(sharding) and Enum.all?(Map.values(sharding), &is_list/1)) do
      raise ArgumentError,
            "expected #{kind} sharding to be a map from the tensor's axes to lists of the mesh's, " <>
              "such as %{0 => [0]}, got: #{inspect(sharding)}"
    end

    cuts = Enum.group_by(sharding, &axis!(tensor, elem(&1, 0)))

    for {index, [_, {axis, _} | _]} <- cuts do
      raise ArgumentError,
            "tensor dimension #{inspect(axis)} (index #{index}) was specified multiple times"
    end

    mesh_axes!(Enum.concat(Map.values(sharding)), mesh, kind)
    Enum.with_index(extents(tensor), fn _, at -> Enum.flat_map(cuts[at] || [], &elem(&1, 1)) end)
  end

  defp axis!(%T{vectorized_axes: vectorized} = tensor, axis)
       when is_integer(axis) or is_atom(axis) do
    Enum.find_index(vectorized, &(elem(&1, 0) == axis)) ||
      length(vectorized) + Nx.axis_index(tensor, axis)
  end

  defp axis!(_tensor, axis),
    do: raise(ArgumentError, "#{inspect(axis)} is neither an axis nor its name")

  defp mesh_axes!(axes, mesh, kind) do
    for axis <- axes, axis not in 0..(tuple_size(mesh) - 1)//1 do
      raise ArgumentError,
            "axis #{inspect(axis)} is not valid for mesh with #{tuple_size(mesh)} axes"
    end

    for axis <- axes -- Enum.uniq(axes),
        do: raise(ArgumentError, "axis #{axis} was used twice in the same #{kind} sharding")
  end
end
