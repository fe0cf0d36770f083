package dev.semel.spring;

import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.lang.reflect.Method;
import java.util.Set;
import java.util.stream.Collectors;
import org.springframework.asm.ClassReader;
import org.springframework.asm.ClassVisitor;
import org.springframework.asm.Handle;
import org.springframework.asm.MethodVisitor;
import org.springframework.asm.Opcodes;
import org.springframework.asm.SpringAsmInfo;
import org.springframework.asm.Type;

/**
 * Refuses a bean that calls its own {@link Idempotent} method on {@code this}. Such a call does not
 * pass through Spring's proxy, so it would run unprotected.
 */
final class SelfCalls extends ClassVisitor {
  private final Class<?> type;
  private final String internalName;
  private final Set<String> protectedMethods;

  private SelfCalls(Class<?> type, Set<String> protectedMethods) {
    super(SpringAsmInfo.ASM_VERSION);
    this.type = type;
    this.protectedMethods = protectedMethods;
    internalName = Type.getInternalName(type);
  }

  /** Reads the class files of a bean and its superclasses. */
  static void refuse(Class<?> bean, Set<Method> annotated) {
    Set<String> signatures =
        annotated.stream()
            .map(method -> method.getName() + Type.getMethodDescriptor(method))
            .collect(Collectors.toSet());
    for (Class<?> type = bean; type != null && type != Object.class; type = type.getSuperclass()) {
      try (InputStream file =
          bean.getResourceAsStream("/" + Type.getInternalName(type) + ".class")) {
        if (file != null) { // A generated class has none.
          new ClassReader(file).accept(new SelfCalls(type, signatures), ClassReader.SKIP_DEBUG);
        }
      } catch (IOException unreadable) {
        throw new UncheckedIOException(unreadable);
      }
    }
  }

  @Override
  public MethodVisitor visitMethod(
      int access, String name, String descriptor, String signature, String[] exceptions) {
    // A bridge method is the compiler's, and only passes on a call that the proxy has seen.
    return (access & Opcodes.ACC_BRIDGE) == 0 ? new Caller(name, descriptor) : null;
  }

  /**
   * One method's code. If it gets an object of its own class from anywhere, that may be the proxy,
   * so it is let be. Otherwise a call on its own class can only be a call on {@code this}.
   */
  private final class Caller extends MethodVisitor {
    private final String name;
    private boolean mayHaveProxy;
    private String called;

    Caller(String name, String descriptor) {
      super(SpringAsmInfo.ASM_VERSION);
      this.name = name;
      noteTypes(descriptor);
    }

    @Override
    public void visitFieldInsn(int opcode, String owner, String field, String descriptor) {
      noteTypes(descriptor);
    }

    @Override
    public void visitTypeInsn(int opcode, String castTo) {
      noteTypes("L" + castTo + ";");
    }

    @Override
    public void visitMethodInsn(
        int opcode, String owner, String method, String descriptor, boolean isInterface) {
      noteTypes(Type.getReturnType(descriptor).getDescriptor());
      noteCall(owner, method, descriptor);
    }

    @Override
    public void visitInvokeDynamicInsn(
        String method, String descriptor, Handle bootstrap, Object... arguments) {
      // `this::pay` captures its receiver. `Payments::pay` is given one later.
      Type[] captured = Type.getArgumentTypes(descriptor);
      for (Object argument : arguments) {
        if (captured.length == 1 && argument instanceof Handle target) {
          noteCall(captured[0].getInternalName(), target.getName(), target.getDesc());
        }
      }
    }

    @Override
    public void visitEnd() {
      if (called != null && !mayHaveProxy) {
        throw new IllegalStateException(
            "%s.%s calls its own @Idempotent method %s, which skips Spring's proxy and would run unprotected: call it from another bean, or through an injected reference to this one"
                .formatted(type.getName(), name, called));
      }
    }

    private void noteTypes(String descriptor) {
      mayHaveProxy |= descriptor.contains("L" + internalName + ";");
    }

    private void noteCall(String owner, String method, String descriptor) {
      if (owner.equals(internalName) && protectedMethods.contains(method + descriptor)) {
        called = method;
      }
    }
  }
}
