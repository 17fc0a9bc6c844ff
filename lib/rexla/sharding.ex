defmodule Rexla.Sharding do
  @moduledoc """
  Cuts tensors into the shards that `Rexla.shard_jit/3` takes, and joins those that it returns.
  [Several devices](sharding.md) is the guide.

  The devices of a mesh are numbered in row-major order, and each list here has an item for each.
  """

  alias Nx.Defn.Composite
  alias Rexla.{Backend, Options, Remote, Tree, Value}
  alias Rexla.Sharding.Spec

  @typedoc """
  Says which axes of the mesh cut which axes of a tensor into equal shards. A key is an axis, which may
  be negative, or its name. Along the mesh's other axes the tensor is replicated.

  `%{0 => [0]}` cuts the rows along the mesh's first axis, and `%{}` gives each device the whole.
  """
  @type tensor_sharding :: %{optional(integer() | atom()) => [non_neg_integer()]}

  @typedoc """
  The sharding of a tensor or of a container. That is one of:

    * a `t:tensor_sharding/0`, for every tensor in it
    * a tuple or a map like the container, with a sharding for each part. A map may leave parts out, and
      its keys may be the fields of a struct
    * `nil`, which leaves it out

  To choose by shape, replace each tensor of the whole container with its sharding:

      Nx.Defn.Composite.traverse(params, &if(Nx.rank(&1) == 2, do: %{0 => [0]}))

  """
  @type t :: tensor_sharding() | tuple() | map() | nil

  @doc """
  Cuts a tensor or a container, and copies each device's shards to it.

  A tensor that `sharding` leaves out is replicated. `opts` may name the `:client`, and the `:device_id`
  of the mesh's first device.

  ## Examples

      iex> mesh = %Nx.Mesh{name: "one", shape: {1}}
      iex> [shard] = Rexla.Sharding.split(Nx.tensor([1, 2]), mesh, %{0 => [0]})
      iex> Nx.to_list(shard)
      [1, 2]

  """
  @spec split(Nx.Container.t(), Nx.Mesh.t(), t(), keyword()) :: [Nx.Container.t()]
  def split(container, mesh, sharding, opts \\ []) do
    Options.only!(opts, [:client, :device_id], "Rexla.Sharding.split/4")
    mesh = Spec.mesh!(mesh)
    clients = Spec.clients!(mesh, Remote.client!(Keyword.put_new(opts, :device_id, 0)))
    container = Composite.traverse(container, &Nx.to_tensor/1)
    cuts = Spec.resolve_all!(sharding, container, mesh, "the container")
    Enum.zip_with(Tree.leaves(container), cuts, &Spec.even!(&1, &2, mesh, "the container"))

    container
    |> Tree.leaves()
    |> Enum.zip_with(cuts, &shards(&1, &2, mesh, clients))
    |> then(&[clients | &1])
    |> Enum.zip_with(fn [_client | own] ->
      Tree.zip_with(container, own, fn _, shard -> shard end)
    end)
  end

  @doc """
  Joins each device's shards of a tensor or a container. The result is on the host, and the shards stay.

  ## Examples

      iex> mesh = %Nx.Mesh{name: "pair", shape: {2}}
      iex> Nx.to_list(Rexla.Sharding.join([Nx.tensor([1]), Nx.tensor([2])], mesh, %{0 => [0]}))
      [1, 2]

  """
  @spec join([Nx.Container.t()], Nx.Mesh.t(), t()) :: Nx.Container.t()
  def join(shards, mesh, sharding) do
    mesh = Spec.mesh!(mesh)
    count = Tuple.product(mesh)

    if not (is_list(shards) and length(shards) == count and
              Enum.all?(shards, &Nx.compatible?(&1, hd(shards)))) do
      raise ArgumentError,
            "expected a list of #{count} shards of one structure, type and shape, got: #{inspect(shards)}"
    end

    [first | _] =
      shards = Enum.map(shards, &Composite.traverse(&1, fn it -> Nx.to_tensor(it) end))

    cuts = Spec.resolve_all!(sharding, first, mesh, "the container")
    each = shards |> Enum.map(&Tree.leaves/1) |> Enum.zip() |> Enum.zip(cuts)

    Tree.zip_with(first, each, fn tensor, {own, cuts} ->
      own
      |> concatenate(Enum.with_index(cuts), mesh, 0)
      |> Nx.vectorize(Keyword.keys(tensor.vectorized_axes))
    end)
  end

  # Other backends may be slow to slice.
  defp shards(%{data: %backend{}} = tensor, cuts, mesh, clients) when backend != Backend,
    do: tensor |> Nx.backend_copy({Backend, client: :host}) |> shards(cuts, mesh, clients)

  defp shards(tensor, cuts, mesh, clients),
    do:
      Enum.with_index(
        clients,
        &Nx.backend_copy(shard(tensor, cuts, mesh, &2), {Backend, client: &1})
      )

  defp shard(tensor, cuts, mesh, device) do
    if Enum.all?(cuts, &(&1 == [])) do
      tensor
    else
      {_, shape} = Value.spec(Spec.resize(tensor, cuts, mesh, &div/2))
      lengths = Tuple.to_list(shape)
      starts = Enum.zip_with(cuts, lengths, &(index(&1, mesh, device) * &2))

      tensor
      |> Nx.devectorize()
      |> Nx.slice(starts, lengths)
      |> Nx.vectorize(Keyword.keys(tensor.vectorized_axes))
    end
  end

  defp index(axes, mesh, device) do
    Enum.reduce(
      axes,
      0,
      &(&2 * elem(mesh, &1) + rem(div(device, stride(mesh, &1)), elem(mesh, &1)))
    )
  end

  defp stride(mesh, axis),
    do: Spec.count(mesh, Enum.to_list((axis + 1)..(tuple_size(mesh) - 1)//1))

  # Walks along the mesh's axes in `cuts`, from `device` on.
  defp concatenate(shards, [], _mesh, device),
    do: shards |> elem(device) |> Nx.devectorize() |> Nx.backend_copy({Backend, client: :host})

  defp concatenate(shards, [{[], _} | cuts], mesh, device),
    do: concatenate(shards, cuts, mesh, device)

  defp concatenate(shards, [{[axis | minor], along} | cuts], mesh, device) do
    0..(elem(mesh, axis) - 1)
    |> Enum.map(
      &concatenate(shards, [{minor, along} | cuts], mesh, device + &1 * stride(mesh, axis))
    )
    |> Nx.concatenate(axis: along)
  end
end
