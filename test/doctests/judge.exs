defmodule Rexla.Doctests.Judge do
  @moduledoc false
  # Decides whether Rexla gives what an example shows: as printed, by value, or as other factors of
  # the same matrix. Printed numbers are not parsed. They are taken from `Nx.BinaryBackend`, once
  # it has printed the very same text. No comparison is computed by Rexla.

  import ExUnit.Assertions
  alias Rexla.Doctests.Example

  @type verdict :: :exact | :by_value | :by_reconstruction

  @typedoc """
  A number may be off by `{:own, n}` units in its own last place, or by `{:largest, n}` units in
  the last place of the tensor's largest number.
  """
  @type bound :: {:own | :largest, number()}

  @factorisations ~w(qr/2 eigh/2 svd/2)
  @factor_ulps 8
  @fraction_bits %{{:bf, 16} => 7, {:f, 16} => 10, {:f, 32} => 23, {:f, 64} => 52}

  @doc "A verdict for each step that shows something. Fails on a step that deserves none."
  @spec verdicts(Example.t(), module(), bound()) :: [verdict()]
  def verdicts(example, compiler, bound) do
    results = Example.run(example, Rexla.Backend, compiler)

    for {{{code, text}, %{value: found}}, position} <-
          Enum.with_index(Enum.zip(example.steps, results)),
        text != "" do
      report = "iex>#{code}\nwith #{inspect(compiler)} gives\n#{show(found)}\nnot\n#{text}"

      if example.function != "backend_copy/2",
        do: refute(match?(%{data: %Nx.BinaryBackend{}}, found), "#{code} did not run on Rexla")

      if shows?(found, text),
        do: :exact,
        else: inexact(example, results, position, bound) || flunk(report)
    end
  end

  defp inexact(example, results, position, bound) do
    {_, text} = Enum.at(example.steps, position)
    %{value: found} = Enum.at(results, position)
    references = Example.run(example, Nx.BinaryBackend, Nx.Defn.Evaluator)
    %{value: expected} = Enum.at(references, position)

    cond do
      not shows?(expected, text) -> nil
      not is_struct(found, Nx.Tensor) or outline(found) != outline(expected) -> nil
      error(found, expected, elem(bound, 0)) <= elem(bound, 1) -> :by_value
      example.function in @factorisations and factors?(example, results) -> :by_reconstruction
      true -> nil
    end
  end

  defp shows?(value, "** (" <> _ = text),
    do: is_exception(value) and String.split(show(value)) == String.split(text)

  defp shows?(value, "#" <> _ = text), do: show(value) == text

  defp shows?(value, code) do
    {expected, _} = Nx.with_default_backend(Nx.BinaryBackend, fn -> Code.eval_string(code) end)
    show(value) == show(expected)
  end

  defp show(error) when is_exception(error), do: Exception.format_banner(:error, error)
  defp show(value), do: inspect(value)

  defp outline(%Nx.Tensor{} = tensor), do: %{tensor | data: nil}
  defp outline(_other), do: nil

  ## By value

  # The worst error in units of the last place. An atom is greater than every bound.
  defp error(found, expected, scale) do
    pairs = Enum.zip(Nx.to_flat_list(found), Nx.to_flat_list(expected))
    largest = pairs |> Enum.map(&magnitude(elem(&1, 1))) |> Enum.max()
    bits = @fraction_bits[Nx.Type.to_real(found.type)]

    Enum.max(
      for {a, b} <- pairs, {x, y} <- Enum.zip(parts(a), parts(b)) do
        size = if scale == :own, do: magnitude(b), else: largest

        cond do
          x == y -> 0
          not (is_float(x) and is_float(y)) or bits == nil or size == 0 -> :infinity
          true -> abs(x - y) / 2 ** (floor(:math.log2(size)) - bits)
        end
      end
    )
  end

  defp parts(%Complex{re: re, im: im}), do: [re, im]
  defp parts(number), do: [number]

  defp magnitude(number),
    do: Enum.max([0 | for(part <- parts(number), is_number(part), do: abs(part))])

  ## By reconstruction

  defp factors?(example, results) do
    [{matrix, factors}] =
      for {{code, _}, result} <- Enum.zip(example.steps, results),
          {:=, _, [_, {{:., _, [{_, _, [:Nx, :LinAlg]}, _]}, _, [matrix | _]}]} <-
            [Code.string_to_quoted!(code)],
          do: {matrix |> Code.eval_quoted(result.variables) |> elem(0), result.value}

    factors_of?(example.function, matrix, factors)
  end

  @doc "Whether the factors have their form, are orthonormal where due, and multiply to `matrix`."
  @spec factors_of?(String.t(), term(), tuple()) :: boolean()
  def factors_of?(function, matrix, factors) do
    bits = @fraction_bits[elem(factors, 0).type]

    Nx.with_default_backend(Nx.BinaryBackend, fn ->
      [matrix | factors] = Enum.map([matrix | Tuple.to_list(factors)], &widen/1)

      Enum.all?(identities(function, matrix, factors), fn {found, expected} ->
        error(found, expected, :largest) <= @factor_ulps * 2 ** (52 - bits)
      end)
    end)
  end

  defp identities("qr/2", a, [q, r]), do: [{product(q, r), a}, {r, Nx.triu(r)}, orthonormal(q)]

  defp identities("eigh/2", a, [values, vectors]) do
    rebuilt = product(Nx.multiply(vectors, Nx.new_axis(values, -2)), Nx.LinAlg.adjoint(vectors))
    [{rebuilt, a}, descending(Nx.abs(values)), orthonormal(vectors)]
  end

  defp identities("svd/2", a, [u, s, vt]) do
    count = Nx.axis_size(s, -1)
    left = Nx.multiply(Nx.slice_along_axis(u, 0, count, axis: -1), Nx.new_axis(s, -2))
    rebuilt = product(left, Nx.slice_along_axis(vt, 0, count, axis: -2))

    [{rebuilt, a}, {s, Nx.abs(s)}, descending(s)] ++
      [orthonormal(u), orthonormal(Nx.LinAlg.adjoint(vt))]
  end

  defp descending(values), do: {values, Nx.sort(values, axis: -1, direction: :desc)}

  defp orthonormal(columns) do
    gram = product(Nx.LinAlg.adjoint(columns), columns)
    {gram, Nx.eye(gram.shape, type: :f64)}
  end

  defp product(a, b) do
    batch = Enum.drop(Nx.axes(a), -2)
    Nx.dot(a, [-1], batch, b, [-2], batch)
  end

  defp widen(tensor) do
    tensor
    |> Nx.backend_copy(Nx.BinaryBackend)
    |> Nx.devectorize(keep_names: false)
    |> Nx.as_type(:f64)
  end
end
