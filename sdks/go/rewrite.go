package semel

import (
	"reflect"
	"time"
)

// withTimesInUTC returns a copy of the value with every time.Time in UTC, and says if it has any.
// A type that marshals itself is left alone, unless it embeds a time and is written as one.
func withTimesInUTC(value any) (_ any, hasTime bool) {
	rewrite(reflect.ValueOf(&value).Elem(), func(v reflect.Value) bool {
		if !v.CanSet() || !marshalsItself(v.Addr().Type()) {
			return true
		}
		if at, ok := v.Interface().(time.Time); ok {
			v.Set(reflect.ValueOf(at.UTC()))
			hasTime = true
			return false
		}
		_, embedsTime := v.Interface().(interface{ UTC() time.Time })
		return embedsTime && new(time.Time).UnmarshalJSON(plainJSON(v)) == nil
	})
	return value, hasTime
}

// rewrite lets visit change v and each of its parts, and copies whatever v refers to. A visit says
// whether to go on into the parts.
func rewrite(v reflect.Value, visit func(reflect.Value) bool) {
	if v.IsZero() || !v.CanSet() && v.Kind() != reflect.Struct || !visit(v) {
		return
	}
	rewritten := func(part reflect.Value) reflect.Value {
		own := reflect.New(part.Type()).Elem()
		own.Set(part)
		rewrite(own, visit)
		return own
	}
	switch v.Kind() {
	case reflect.Pointer:
		v.Set(rewritten(v.Elem()).Addr())
	case reflect.Interface:
		v.Set(rewritten(v.Elem()))
	case reflect.Slice:
		v.Set(reflect.AppendSlice(reflect.MakeSlice(v.Type(), 0, v.Len()), v))
		fallthrough
	case reflect.Array:
		for i := 0; i < v.Len() && v.Type().Elem().Kind() != reflect.Uint8; i++ {
			rewrite(v.Index(i), visit)
		}
	case reflect.Map:
		own := reflect.MakeMap(v.Type())
		for members := v.MapRange(); members.Next(); {
			own.SetMapIndex(rewritten(members.Key()), rewritten(members.Value()))
		}
		v.Set(own)
	case reflect.Struct:
		for i := 0; i < v.NumField(); i++ {
			if field := v.Type().Field(i); field.Tag.Get("json") != "-" && (field.IsExported() || field.Anonymous) {
				rewrite(v.Field(i), visit)
			}
		}
	}
}
