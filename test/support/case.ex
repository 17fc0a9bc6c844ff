defmodule Rexla.Case do
  @moduledoc false
  # Compares Rexla with `Nx.BinaryBackend`, on whichever client is the default.

  use ExUnit.CaseTemplate
  import ExUnit.Assertions
  alias Nx.Defn.Composite

  using do
    quote do
      import Rexla.Case
    end
  end

  # Two units in the last place for each type, and a little more where f32 and f64 results are
  # sums. `Nx.BinaryBackend` truncates when it narrows, which alone costs one.
  @tolerances %{
    {:bf, 16} => 2 ** -6,
    {:f, 16} => 2 ** -9,
    {:f, 32} => 1.0e-6,
    {:f, 64} => 1.0e-14,
    {:c, 64} => 1.0e-6,
    {:c, 128} => 1.0e-14,
    {:f, 8} => 0,
    {:f8_e4m3fn, 8} => 0
  }

  def integer_types, do: [:s8, :s16, :s32, :s64, :u8, :u16, :u32, :u64]
  def float_types, do: [:f16, :bf16, :f32, :f64]

  @doc "A tensor on `Nx.BinaryBackend`."
  def plain(data, type \\ nil), do: Nx.tensor(data, type: type, backend: Nx.BinaryBackend)

  @doc "The client's name and the device of a tensor."
  def device(%{data: %Rexla.Backend{buffer: %{client: client}}}),
    do: {client.name, client.device_id}

  @doc "Sets configuration until the end of the test, which must not be async."
  def configure(app \\ :rexla, key, value) do
    before = Application.fetch_env(app, key)
    Application.put_env(app, key, value)

    on_exit(fn ->
      case before do
        {:ok, value} -> Application.put_env(app, key, value)
        :error -> Application.delete_env(app, key)
      end
    end)
  end

  @doc "The name of a client with four devices or more: the GPUs, or else the host as that many."
  def mesh_client do
    configure(:clients, mesh: [device_count: 4])
    if Rexla.Client.device_count(:cuda) >= 4, do: :cuda, else: :mesh
  end

  @doc "Small numbers in no order, which every type holds exactly. Floats are quarters."
  def sample(shape, type, seed \\ 0) do
    {kind, _} = type = Nx.Type.normalize!(type)

    numbers =
      for position <- 1..Tuple.product(shape) do
        number = :erlang.phash2({position, seed}, 13)
        %{u: number, s: number - 6}[kind] || (number - 6) / 4
      end

    numbers |> plain(type) |> Nx.reshape(shape)
  end

  @doc "Checks that `fun` gives the reference's result eagerly and jitted."
  def assert_agrees(fun, args) do
    expected = reference(fun, args)
    assert_gives(fun, args, expected)
  end

  @doc "Checks that `fun` gives `expected` eagerly and jitted."
  def assert_gives(fun, args, expected) do
    moved = Enum.map(args, &Nx.backend_copy(&1, Rexla.Backend))
    assert_close(apply(fun, moved), expected, {:eager, args})
    assert_close(Rexla.jit_apply(fun, args), expected, {:jitted, args})
  end

  def reference(fun, args),
    do: Nx.with_default_backend(Nx.BinaryBackend, fn -> apply(fun, args) end)

  @doc "Integers and non-finite floats must be equal, and other floats within the type's tolerance."
  def assert_close(found, expected, context \\ nil) do
    assert outline(found) == outline(expected)
    pairs = Enum.zip(Composite.flatten_list([found]), Composite.flatten_list([expected]))

    for {{found, expected}, position} <- Enum.with_index(pairs) do
      assert %Rexla.Backend{} = found.data
      numbers = Enum.zip(Nx.to_flat_list(found), Nx.to_flat_list(expected))

      assert Enum.all?(numbers, &close?(&1, @tolerances[found.type])),
             "result #{position} of #{inspect(context)}\nis #{inspect(found)}\nnot #{inspect(expected)}"
    end
  end

  @doc """
  Checks that `fun` is within `bound` of `expected` eagerly and jitted, for results whose small
  elements are differences of large ones.
  """
  def assert_near(fun, args, expected, bound) do
    moved = Enum.map(args, &Nx.backend_copy(&1, Rexla.Backend))

    for found <- [apply(fun, moved), Rexla.jit_apply(fun, args)] do
      assert outline(found) == outline(expected)

      for {a, b} <- Enum.zip(Composite.flatten_list([found]), Composite.flatten_list([expected])) do
        errors = Enum.zip_with(Nx.to_flat_list(a), Nx.to_flat_list(b), &Complex.subtract/2)

        assert Enum.all?(errors, &(Complex.abs(&1) <= bound)),
               "#{inspect(a)}\nis not within #{bound} of #{inspect(b)}"
      end
    end
  end

  @doc "As `assert_near/4`, with the reference's result."
  def assert_near(fun, args, bound), do: assert_near(fun, args, reference(fun, args), bound)

  @doc "Complex numbers whose parts are those of `sample/3`."
  def complex_sample(shape, type, seed \\ 0) do
    real = type |> Nx.Type.normalize!() |> Nx.Type.to_real()
    reference(&Nx.complex/2, [sample(shape, real, seed), sample(shape, real, seed + 100)])
  end

  defp outline(container),
    do: Composite.traverse(container, &{&1.type, &1.shape, &1.names, &1.vectorized_axes})

  defp close?({found, expected}, tolerance) when is_float(found) and is_float(expected),
    do: abs(found - expected) <= tolerance * abs(expected)

  defp close?({%Complex{} = found, %Complex{re: re, im: im} = expected}, tolerance)
       when is_float(re) and is_float(im),
       do: Complex.abs(Complex.subtract(found, expected)) <= tolerance * Complex.abs(expected)

  defp close?({found, expected}, _tolerance), do: found == expected
end
