package dev.semel;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.core.JsonToken;
import java.io.IOException;
import java.math.BigDecimal;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.TreeMap;

/** The digest of JSON that every language shares. docs/reference/fingerprint.md specifies it. */
final class Fingerprint {
  private static final int DEEPEST = 100;
  private static final int LARGEST_EXPONENT = 9999;
  private static final int PLAIN_DIGITS = 20;
  // Its parsers refuse a number that is longer than 1,000 characters.
  private static final JsonFactory PARSERS = new JsonFactory();

  private Fingerprint() {}

  static String of(String json) throws IOException {
    String form = canonical(json);
    if (!isUnicode(form)) {
      throw new IOException("it has half of a surrogate pair");
    }
    return "v1:" + HexFormat.of().formatHex(Name.sha256(form.getBytes(UTF_8)));
  }

  /** Java encodes half of a surrogate pair as "?", which would make different texts equal. */
  static boolean isUnicode(String text) {
    return text.codePoints().noneMatch(point -> Character.getType(point) == Character.SURROGATE);
  }

  static String canonical(String json) throws IOException {
    try (JsonParser parser =
        PARSERS.createParser(json.startsWith("\uFEFF") ? json.substring(1) : json)) {
      if (parser.nextToken() == null) {
        throw new IOException("it is empty");
      }
      String form = value(parser, 0);
      if (parser.nextToken() != null) {
        throw new IOException("it has more than one value");
      }
      return form;
    }
  }

  static int compareCodePoints(String a, String b) {
    return Arrays.compareUnsigned(a.getBytes(UTF_8), b.getBytes(UTF_8));
  }

  static String quote(String text) {
    StringBuilder out = new StringBuilder("\"");
    for (char c : text.toCharArray()) {
      int escape = "\"\\\b\t\n\f\r".indexOf(c);
      if (escape >= 0) {
        out.append('\\').append("\"\\btnfr".charAt(escape));
      } else if (c < ' ') {
        out.append("\\u").append(HexFormat.of().toHexDigits(c));
      } else {
        out.append(c);
      }
    }
    return out.append('"').toString();
  }

  private static String value(JsonParser parser, int depth) throws IOException {
    if (parser.currentToken().isStructStart() && depth == DEEPEST) {
      throw new IOException("it is nested more than " + DEEPEST + " levels deep");
    }
    return switch (parser.currentToken()) {
      case START_OBJECT -> object(parser, depth + 1);
      case START_ARRAY -> array(parser, depth + 1);
      case VALUE_STRING -> quote(parser.getText());
      case VALUE_NUMBER_INT, VALUE_NUMBER_FLOAT -> number(parser.getText());
      default -> parser.getText();
    };
  }

  private static String array(JsonParser parser, int depth) throws IOException {
    List<String> items = new ArrayList<>();
    while (parser.nextToken() != JsonToken.END_ARRAY) {
      items.add(value(parser, depth));
    }
    return "[" + String.join(",", items) + "]";
  }

  private static String object(JsonParser parser, int depth) throws IOException {
    Map<String, String> members = new TreeMap<>(Fingerprint::compareCodePoints);
    while (parser.nextToken() != JsonToken.END_OBJECT) {
      String name = parser.currentName();
      parser.nextToken();
      if (members.put(name, quote(name) + ":" + value(parser, depth)) != null) {
        throw new IOException("it has an object with a duplicate member name");
      }
    }
    return "{" + String.join(",", members.values()) + "}";
  }

  private static String number(String literal) throws IOException {
    int mark = literal.toLowerCase(Locale.ROOT).indexOf('e');
    if (mark >= 0 && Math.abs(Double.parseDouble(literal.substring(mark + 1))) > LARGEST_EXPONENT) {
      throw new IOException("it has a number whose exponent is beyond " + LARGEST_EXPONENT);
    }
    BigDecimal number = new BigDecimal(literal).stripTrailingZeros();
    int exponent = -number.scale();
    return exponent >= 0 && number.precision() + exponent <= PLAIN_DIGITS
        ? number.toPlainString()
        : number.unscaledValue() + "e" + exponent;
  }
}
