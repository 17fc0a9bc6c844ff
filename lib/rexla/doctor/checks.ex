defmodule Rexla.Doctor.Checks do
  @moduledoc false
  # Small programs, one for each family of kernels, with results that are worked out here in Elixir.
  # Each takes small integers as `s8` and gives `f32`, so most results must be exact.

  alias Rexla.{Buffer, Client, Executable, Native}

  @type t :: %{
          name: atom(),
          program: String.t(),
          args: [binary()],
          expected: [number()],
          tolerance: number()
        }

  @type version :: {non_neg_integer(), non_neg_integer()}

  # Products of this size use tensor cores, and with these inputs no sum is too large for `bf16`.
  @side 128
  @depth 64

  @spec all() :: [t()]
  def all, do: [elementwise(), softmax(), sort() | products()]

  @doc "Compiles the check, whatever is on disk, and runs it."
  @spec run(t(), Client.t()) :: :ok | {:wrong, String.t()}
  def run(check, client) do
    executable = Executable.compile(check.program, client: client, cache: false)
    [result] = Executable.run(executable, check.args)
    found = for <<element::binary-4 <- Buffer.to_binary(result)>>, do: number(element)
    Buffer.deallocate(result)

    found
    |> Enum.zip(check.expected)
    |> Enum.with_index()
    |> Enum.find_value(:ok, fn {{found, expected}, at} ->
      if not is_float(found) or abs(found - expected) > check.tolerance * abs(expected),
        do: {:wrong, "element #{at} of the #{check.name} check is #{found} and not #{expected}"}
    end)
  end

  @doc "The PTX version and target of a card's most demanding kernels, which are large products."
  @spec highest_ptx(version() | nil, version() | nil) :: {version(), String.t()} | {nil, nil}
  def highest_ptx(capability, cuda) do
    headers =
      for type <- [:f16, :bf16],
          {:ok, texts} <- [Native.to_ptx(large_product(type), capability, cuda)],
          text <- texts,
          [_, major, minor, target] = Regex.run(~r/\.version (\d+)\.(\d+)\s+\.target (\w+)/, text),
          do: {{String.to_integer(major), String.to_integer(minor)}, target}

    Enum.max(headers, fn -> {nil, nil} end)
  end

  defp large_product(type) do
    """
    graph main(%a: #{type}[4096,4096], %b: #{type}[4096,4096]) {
      %y = dot %a, %b left=[1] right=[0]
      return %y
    }
    """
  end

  defp elementwise do
    [row] = matrix(1, 1001, 9)
    body = "%e = exp %a\n%s = sin %a\n%y = multiply %e, %s"

    check(
      :elementwise,
      :f32,
      [[row]],
      body,
      [for(x <- row, do: :math.exp(x) * :math.sin(x))],
      1.0e-5
    )
  end

  defp softmax do
    rows = matrix(5, 300, 4)

    body = """
    %e = exp %a
    %sum = sum %e axes=[1]
    %sums = broadcast %sum axes=[0] : f32[5,300]
    %y = divide %e, %sums
    """

    expected =
      for row <- rows do
        sum = Enum.sum_by(row, &:math.exp/1)
        Enum.map(row, &(:math.exp(&1) / sum))
      end

    check(:softmax, :f32, [rows], body, expected, 1.0e-4)
  end

  defp sort do
    rows = matrix(2, 50, 100)
    check(:sort, :f32, [rows], "%y = sort %a", Enum.map(rows, &Enum.sort/1), 0)
  end

  defp products do
    {left, right} = {matrix(@side, @depth, 2), matrix(@depth, @side, 2)}
    columns = Enum.zip_with(right, & &1)
    dot = fn row, column -> Enum.zip_reduce(row, column, 0, &(&1 * &2 + &3)) end
    expected = for row <- left, do: Enum.map(columns, &dot.(row, &1))

    for {name, type} <- [f32_product: :f32, f16_product: :f16, bf16_product: :bf16],
        do: check(name, type, [left, right], "%y = dot %a, %b left=[1] right=[0]", expected, 0)
  end

  # `body` makes `%y` from the matrices `%a` and `%b`, all of this type.
  defp check(name, type, matrices, body, expected, tolerance) do
    inputs = Enum.zip(["a", "b"], Enum.map(matrices, &shape/1))

    program = """
    graph main(#{Enum.map_join(inputs, ", ", fn {id, shape} -> "%#{id}8: s8#{shape}" end)}) {
    #{for {id, shape} <- inputs, do: "%#{id} = convert %#{id}8 : #{type}#{shape}\n"}
    #{body}
    %result = convert %y : f32#{shape(expected)}
    return %result
    }
    """

    args = for rows <- matrices, do: for(row <- rows, x <- row, into: <<>>, do: <<x>>)

    %{
      name: name,
      program: program,
      args: args,
      expected: Enum.concat(expected),
      tolerance: tolerance
    }
  end

  defp shape([row | _] = rows), do: "[#{length(rows)},#{length(row)}]"

  defp matrix(rows, columns, most) do
    for row <- 1..rows do
      for column <- 1..columns, do: :erlang.phash2({rows, row, column}, 2 * most + 1) - most
    end
  end

  defp number(<<number::float-32-little>>), do: number
  defp number(_), do: "not finite"
end
