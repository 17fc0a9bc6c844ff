defmodule Rexla.Kino.HTML do
  @moduledoc false
  # Markup as data, and the parts that all views share. Every string in a tree is text and is
  # escaped here, so no view can forget to. A page has no script and loads nothing.

  @typedoc "An element is `{tag, attributes, children}`. `nil` and `false` are nothing."
  @type t :: {atom(), keyword(), t()} | String.t() | number() | atom() | [t()]

  @external_resource Path.join(__DIR__, "style.css")
  @style File.read!(Path.join(__DIR__, "style.css"))

  @entities %{"&" => "&amp;", "<" => "&lt;", ">" => "&gt;", "\"" => "&quot;", "'" => "&#39;"}

  @spec page(t()) :: String.t()
  def page(tree),
    do:
      IO.iodata_to_binary(["<style>", @style, "</style>", render({:div, [class: "rexla"], tree})])

  @doc "Headline figures, each a value above its label."
  @spec figures([{t(), String.t()}]) :: t()
  def figures(figures) do
    {:div, [class: "figures"],
     for({value, label} <- figures, do: {:div, [], [{:b, [], value}, {:span, [], label}]})}
  end

  @doc "`columns` has a heading and a class for each cell of a row."
  @spec table([{String.t(), String.t()}], [[t()]]) :: t()
  def table(columns, rows) do
    cells = &{:tr, [], Enum.zip_with(columns, &2, fn {_, c}, cell -> {&1, [class: c], cell} end)}
    heading = cells.(:th, Enum.map(columns, &elem(&1, 0)))
    body = Enum.map(rows, &cells.(:td, &1))
    {:div, [class: "scroll"], {:table, [], [{:thead, [], heading}, {:tbody, [], body}]}}
  end

  @doc "A bar that `parts`, each an amount and a class, fill as far as their share of `whole`."
  @spec meter([{number(), String.t()}], number()) :: t()
  def meter(parts, whole) do
    {:div, [class: "meter"],
     for {amount, class} <- parts, amount > 0 do
       {:i, [class: class, style: "width:#{percent(amount, whole)}"], []}
     end}
  end

  @spec percent(number(), number()) :: String.t()
  def percent(_part, whole) when whole == 0, do: "0%"
  def percent(part, whole), do: "#{:erlang.float_to_binary(100 * part / whole, decimals: 2)}%"

  @spec note(t()) :: t()
  def note(text), do: {:p, [class: "note"], text}

  @doc "The first `limit` items, and a note about the `nouns` that this leaves out, if any."
  @spec first([item], pos_integer(), String.t()) :: {[item], t()} when item: term()
  def first(items, limit, nouns) do
    {shown, rest} = Enum.split(items, limit)
    {shown, rest != [] and note("Not shown: #{length(rest)} more #{nouns}.")}
  end

  defp render(nothing) when nothing in [nil, false], do: []
  defp render(trees) when is_list(trees), do: Enum.map(trees, &render/1)

  defp render({tag, attributes, children}) do
    attributes = for {name, value} <- attributes, value, do: [" #{name}=\"", escape(value), ?"]
    ["<#{tag}", attributes, ?>, render(children), "</#{tag}>"]
  end

  defp render(text), do: escape(text)

  # Paths and the environment may hold any bytes, and Livebook sends a page as JSON.
  defp escape(text) do
    text
    |> to_string()
    |> String.replace_invalid()
    |> String.replace(Map.keys(@entities), &@entities[&1])
  end
end
