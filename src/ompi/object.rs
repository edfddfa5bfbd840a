//! Objects that Open MPI can retain and release, with a Rust value inside.

use super::Ompi;
use super::abi::{Class, Object};
use super::interposed::ClassName;
use std::marker::PhantomData;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};

/// A subclass of one of Open MPI's classes. A `Value` follows the parent's fields, and is dropped with the object.
pub struct Subclass<Value> {
    name: ClassName,
    /// The address of the leaked `Class`, which Open MPI writes to.
    class: OnceLock<usize>,
    adds_field: bool,
    value: PhantomData<fn() -> Value>,
}

impl<Value> Subclass<Value> {
    pub const fn new(name: ClassName) -> Self {
        Subclass { name, class: OnceLock::new(), adds_field: true, value: PhantomData }
    }

    /// A subclass no larger than its parent, whose last field the value takes.
    pub const fn in_last_field(name: ClassName) -> Self {
        const { assert!(size_of::<Value>() == size_of::<usize>()) };
        Subclass { name, class: OnceLock::new(), adds_field: false, value: PhantomData }
    }

    /// # Safety
    /// `object` is of this class.
    unsafe fn place_of_value(object: *const Object) -> *mut Value {
        // SAFETY: the value is the last thing in the object.
        unsafe { object.byte_add((*(*object).class).size - size_of::<Value>()).cast_mut().cast() }
    }

    unsafe extern "C" fn destruct(object: *mut Object) {
        // SAFETY: Open MPI calls this once, on an object of this class.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| unsafe {
            Self::place_of_value(object).drop_in_place()
        }));
    }

    /// # Safety
    /// `parent` is one of Open MPI's classes, the same in every call.
    unsafe fn class(&self, parent: *const Class) -> *mut Class {
        const { assert!(align_of::<Value>() <= align_of::<libc::max_align_t>()) };
        // SAFETY: the caller's promise.
        let inherited = unsafe { (*parent).size }.next_multiple_of(align_of::<Value>());
        *self.class.get_or_init(|| {
            Box::into_raw(Box::new(Class {
                name: self.name.0.as_ptr(),
                parent,
                construct: None,
                destruct: Some(Self::destruct),
                initialized: 0,
                depth: 0,
                constructors: ptr::null(),
                destructors: ptr::null(),
                size: inherited + if self.adds_field { size_of::<Value>() } else { 0 },
            })) as usize
        }) as *mut Class
    }

    /// Makes an object with one reference in the caller's storage.
    ///
    /// # Safety
    /// `parent` is one of Open MPI's classes, the same in every call, and `object` has room for this class.
    pub unsafe fn construct(&self, ompi: &Ompi, parent: *const Class, object: *mut Object, value: Value) {
        // SAFETY: the caller's promise.
        unsafe {
            let class = self.class(parent);
            construct(ompi, class, object);
            Self::place_of_value(object).write(value);
        }
    }

    /// A new object with one reference, or `None` when memory has run out.
    ///
    /// # Safety
    /// `parent` is one of Open MPI's classes, the same in every call.
    pub unsafe fn create(&self, ompi: &Ompi, parent: *const Class, value: Value) -> Option<*mut Object> {
        // SAFETY: the caller's promise.
        unsafe { create(ompi, self.class(parent)).inspect(|object| Self::place_of_value(*object).write(value)) }
    }

    /// `None` for null and for an object of another class.
    ///
    /// # Safety
    /// `object` is null or an object that outlives the reference.
    pub unsafe fn value<'a>(&self, object: *const Object) -> Option<&'a Value> {
        // SAFETY: the caller's promise, and the class shows what it is.
        unsafe { (object.as_ref()?.class as usize == *self.class.get()?).then(|| &*Self::place_of_value(object)) }
    }
}

/// # Safety
/// `object` has room for the class.
unsafe fn construct(ompi: &Ompi, class: *const Class, object: *mut Object) {
    // SAFETY: the caller's promise. Initialising a class again does nothing, except after a finalize, and leaves a list of
    // constructors that ends in null.
    unsafe {
        (ompi.initialize_class)(class.cast_mut());
        object.write(Object { class, references: 1 });
        (0..).map_while(|index| *(*class).constructors.add(index)).for_each(|construct| construct(object));
    }
}

/// A new object with one reference, or `None` when memory has run out.
///
/// # Safety
/// It is one of Open MPI's classes.
pub unsafe fn create(ompi: &Ompi, class: *const Class) -> Option<*mut Object> {
    // SAFETY: the caller's promise. Open MPI frees objects with `free`.
    unsafe {
        ptr::NonNull::new(libc::calloc(1, (*class).size).cast())
            .map(ptr::NonNull::as_ptr)
            .inspect(|object| construct(ompi, class, *object))
    }
}

/// # Safety
/// The object is live.
unsafe fn references<'a>(object: *mut Object) -> &'a AtomicI32 {
    // SAFETY: the caller's promise. Where there are threads, Open MPI changes the count atomically too.
    unsafe { AtomicI32::from_ptr(&raw mut (*object).references) }
}

/// # Safety
/// The object is live.
pub unsafe fn retain(object: *mut Object) {
    // SAFETY: the caller's promise.
    unsafe { references(object) }.fetch_add(1, Ordering::Relaxed);
}

/// # Safety
/// The caller owns a reference to the object.
pub unsafe fn release(object: *mut Object) {
    // SAFETY: the caller's promise. A class's list of destructors ends in null.
    unsafe {
        if references(object).fetch_sub(1, Ordering::AcqRel) == 1 {
            let destructors = (*(*object).class).destructors;
            (0..).map_while(|index| *destructors.add(index)).for_each(|destruct| destruct(object));
            libc::free(object.cast());
        }
    }
}
